import pickle

import pytest

from precision_lab.errors import InputError

URLS = ["http://me:hunter2@127.0.0.1:9/x", "http://me:a/hunter2@@127.0.0.1:9/x", "http://127.0.0.1:9/x?key=hunter2"]


@pytest.mark.parametrize("url", URLS)
@pytest.mark.parametrize("words", ["run exp=kl_vs_fp32 text={}", "run exp={}", "report {}/", "diff {}/ results"])
def test_a_url_in_the_wrong_place_keeps_its_secret(words, url, cli):
    status, printed = cli(*words.format(url).split())
    assert status == 2 and "hunter2" not in printed


def test_a_message_loses_only_the_secrets_of_a_url():
    error = InputError("No https://me:pw@host/a?key=b. Is it owner/model@main, C:/a@b or http://localhost:8000?")
    assert str(error) == "No https://…@host/a?…. Is it owner/model@main, C:/a@b or http://localhost:8000?"
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
