"""A repair gives what the model meant, or nothing."""

import pytest

from tests.models.conversations import chat_stream, fragment, read


async def arguments_of(text):
    (call,) = (await read(chat_stream(fragment(text, "f", index=0)))).tool_calls
    return call.arguments


@pytest.mark.parametrize(
    "text",
    [
        '{"cents": 10*100}',
        '{"cents": 1 000}',
        '{"cents": 1/**/000}',
        '{"cents": 5 + 3}',
        '{"cents": 900 // 3\n}',
        '{"ids": [1, 2, ...]}',
        '{"text": "x" + "y"}',
        '{text: x"and more"}',
        r'{"path": "C:\dir\new"}',
        r'{"text": "\x1b[0m"}',
        '{"a": 1 /* }',
    ],
)
async def test_arguments_whose_meaning_would_be_a_guess_are_unreadable(text):
    assert await arguments_of(text) is None


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (r'{"pattern": "\d+\.\"", "b": "\n"}', {"pattern": r'\d+\."', "b": "\n"}),
        (r'{"text": "it\'s"}', {"text": "it's"}),
        ('{"url": "https://a.test", // it\'s this }\n}', {"url": "https://a.test"}),
        ("{True: True, /* 'or' */ größe: None}", {"True": True, "größe": None}),
        ('{"text": "a: None,]\nb"}', {"text": "a: None,]\nb"}),
    ],
)
async def test_a_slip_with_one_meaning_is_mended(text, arguments):
    assert await arguments_of(text) == arguments


@pytest.mark.parametrize("depth", [100, 900])
async def test_arguments_too_deep_to_send_back_are_unreadable(depth):
    arguments = await arguments_of('{"a": ' + "[" * depth + "]" * depth + "}")
    assert (arguments is None) == (depth == 900)
