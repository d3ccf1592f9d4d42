import pytest

from app.messages import without_secrets


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("logger.uri=https://ann:s3cret@host:5000/a", "logger.uri=https://ann:***@host:5000/a"),
        (
            "uri: postgresql+psycopg://ann:p@s/s:1@db/runs\nnext: a@b",
            "uri: postgresql+psycopg://ann:***@db/runs\nnext: a@b",
        ),
        ("http://ann@site.org:s3cret@host", "http://ann@site.org:***@host"),
        ("http://a:one@x,http://:two@y", "http://a:***@x,http://:***@y"),
        ("'https://t0ken@host/a'", "'https://***@host/a'"),
        ("mysql://db/runs?user=ann&password=s3cret&ssl=1", "mysql://db/runs?user=ann&password=***&ssl=1"),
        ("http://host:5000/a hf://datasets/a/b@main sqlite:///a.db abfs://box@account eos_token=x", None),
    ],
)
def test_only_a_urls_secret_is_hidden(text, shown):
    assert without_secrets(text) == (shown or text) == without_secrets(shown or text)
