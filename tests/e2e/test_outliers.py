"""The outlier card of the model page."""

import shutil
from pathlib import Path

from playwright.sync_api import expect

from deltamodels import load_model
from tests.support.processes import start_server


def test_model_page_corrects_and_confirms_outliers(open_page, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "formats" / "format-1-outliers.zip", tmp_path)
    model = load_model("typos", tmp_path / "home")
    true_price = model.case("copy")["value"]
    with start_server(tmp_path / "home") as server:
        session = open_page(server, "model/typos")
        for case_id, text in (("P7", f"{true_price:.0f}"), ("P9", "")):
            link = session.page.get_by_role("button", name=case_id)
            link.click()
            session.get_field("Corrected price").fill(text)
            session.check_accessibility()
            session.page.get_by_role("button", name="Use this case").click()
            expect(link).to_have_count(0)
            expect(session.page.get_by_role("heading", name="Methods")).to_be_visible()
        session.page.close()  # Before the server stops, or a pending request would log an error.

    assert (list(model.cases(outliers=True)), model.case("P7")["value"]) == ([], true_price)
