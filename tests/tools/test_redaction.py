"""Approvers and the audit trail see the call, and none of its secrets."""

from typing import TypedDict

import pytest

from treadle import ConfigError, tool
from treadle.tools.redaction import redacted

SECRET = """password PASSWORD dbPassword new-password password2 password_confirm passwd pwd token
accessToken refresh_tokens APIKey X-Api-Key api_keys client_secret AWS_SECRET_ACCESS_KEY private_key
Authorization Set-Cookie credentials card_number cardNo CVV pin userPIN ssn"""
ORDINARY = """max_tokens input_tokens token_count tokenizer page_token key keys sort_key
idempotency_key public_key keyword author shipping passenger compass secretary password_policy
card_type order_number amount"""


@pytest.mark.parametrize("name", SECRET.split())
def test_a_secret_looking_field_is_hidden_at_any_depth(name):
    arguments = {"items": [{name: 1234, "id": 1}]}
    assert redacted(arguments) == {"items": [{name: "[redacted]", "id": 1}]}
    assert arguments["items"][0][name] == 1234


@pytest.mark.parametrize("name", ORDINARY.split())
def test_an_ordinary_field_is_shown(name):
    assert redacted({name: "x"}) == {name: "x"}


def test_a_declared_field_is_hidden_in_any_spelling():
    shown = redacted({"patient": {"dateOfBirth": "1990", "name": "Ada"}}, ["date_of_birth"])
    assert shown == {"patient": {"dateOfBirth": "[redacted]", "name": "Ada"}}


def test_a_mistyped_field_is_refused_before_it_leaks():
    def pay(iban: str, extra: dict) -> TypedDict("Receipt", {"address": str}): ...

    for facts in ({"redact": ["ibna"]}, {"redact_result": "adress"}):
        with pytest.raises(ConfigError, match="Did you mean"):
            _ = tool(pay, **facts).spec
    assert tool(pay, redact=["IBAN", "birthday", "extra.ibans"], redact_result=["address"]).spec


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("postgres://app:p@ss@db:5432/shop", "postgres://app:[redacted]@db:5432/shop"),
        ("https://a.example/?q=1&api_key=abc&n=2", "https://a.example/?q=1&api_key=[redacted]&n=2"),
        ("-H 'Authorization: Bearer a.b' -v", "-H 'Authorization: Bearer [redacted]' -v"),
        ("Authorization: Basic YTpi", "Authorization: Basic [redacted]"),
        ("API_KEY='a.b' deploy --max_tokens=5", "API_KEY='[redacted]' deploy --max_tokens=5"),
        ('{"user": "ada", "password": "a\\"b"}', '{"user": "ada", "password": "[redacted]"}'),
        ('{"password": "two words"}', '{"password": "[redacted]"}'),
        ("get(h={'Authorization': 'Bearer a'})", "get(h={'Authorization': '[redacted]'})"),
        ({"name": "Cookie", "value": "a"}, {"name": "Cookie", "value": "[redacted]"}),
        ({"reset_password": True}, {"reset_password": True}),
        ("https://a.example:8080/@ada", "https://a.example:8080/@ada"),
    ],
)
def test_a_secret_inside_a_value_is_hidden_and_the_rest_is_kept(value, expected):
    assert redacted({"value": value}) == {"value": expected}
    assert redacted({"rows": [[1, value]]}) == {"rows": [[1, expected]]}


@pytest.mark.parametrize(
    "command", ["curl http://a:$(other)@host", 'TOKEN="$(other)" ls', "TOKEN=$(other) ls"]
)
def test_an_approver_still_sees_that_a_secret_runs_a_command(command):
    assert "$(" in redacted({"command": command})["command"]


@pytest.mark.parametrize("start", ["TOKEN=[", "TOKEN='a\\'", 'A=" token="', "TOKEN=\n"])
def test_a_secret_hides_no_more_of_a_command_than_one_word(start):
    assert redacted({"command": f'{start} touch x #"'})["command"].endswith(' touch x #"')
