"""`python -m deltamodels` is the `deltamodels` command."""

from deltamodels.cli import main

if __name__ == "__main__":
    main()
