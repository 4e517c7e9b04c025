# docker build .                    trains and serves
# docker build --target serving .   serves only, without TensorFlow

FROM python:3.14-slim-trixie AS wheel
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY deltamodels deltamodels
COPY api api
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

FROM python:3.14-slim-trixie AS serving
# Debian 13 has SQLite 3.46, whose WAL-reset bug can corrupt a database. Only that library comes from Debian testing.
RUN sed -i 's/^Suites: trixie trixie-updates$/& forky/' /etc/apt/sources.list.d/debian.sources \
    && printf 'Package: *\nPin: release n=forky\nPin-Priority: -1\n\nPackage: libsqlite3-0\nPin: release n=forky\nPin-Priority: 990\n' \
        > /etc/apt/preferences.d/sqlite \
    && apt-get update \
    && apt-get install --yes --no-install-recommends libsqlite3-0 \
    && rm -rf /var/lib/apt/lists/* \
    && python -c "import sqlite3; assert sqlite3.sqlite_version_info >= (3, 51, 3), sqlite3.sqlite_version"
RUN --mount=source=requirements,target=/requirements \
    pip install --no-cache-dir --no-deps --requirement /requirements/serving.txt
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install --no-cache-dir --no-deps /wheels/*.whl \
    && useradd --create-home --uid 10001 deltamodels \
    && install --directory --owner deltamodels /data
USER 10001
ENV DELTAMODELS_HOME=/data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health/ready', timeout=4)"]
ENTRYPOINT ["deltamodels"]
CMD ["serve", "--host", "0.0.0.0"]

FROM serving AS full
USER 0
RUN --mount=source=requirements,target=/requirements \
    pip install --no-cache-dir --no-deps --requirement /requirements/full.txt
USER 10001
