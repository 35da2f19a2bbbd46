import base64

import pytest

from treadle import (
    ConfigError,
    Context,
    Image,
    InlineTool,
    Message,
    Param,
    Prompt,
    Settings,
    System,
    Text,
    ToolCall,
    ToolError,
    ToolResult,
    render,
    tool,
)
from treadle.prompts.messages import user_message
from treadle.prompts.render import render_instructions


def find_order(order_id: str) -> str:
    """Look an order up."""


def desk(vip):
    return [System("Be brief.", vip and "Be generous."), None, (each for each in [find_order])]


def test_components_nest_and_false_ones_drop_out():
    rendered = render(Prompt(desk(vip=False), [[Message("user", "Hi")]], System("Be kind.")))
    assert rendered.system == "Be brief.\n\nBe kind."
    assert [each.name for each in rendered.tools] == ["find_order"]
    assert rendered.messages == (Message("user", "Hi"),)


def test_a_tree_that_was_built_from_a_generator_renders_the_same_twice():
    prompt = Prompt(desk(vip=True))
    assert [len(render(prompt).tools) for _ in range(2)] == [1, 1]


def test_loose_text_and_blocks_make_one_user_message():
    image = Image(b"png")
    rendered = render(["Look.", "Closely.", image, Message("assistant", ["A cat."]), "Sure?"])
    assert rendered.messages == (
        Message("user", (Text("Look.\n\nClosely."), image)),
        Message("assistant", "A cat."),
        Message("user", "Sure?"),
    )


def test_loose_text_in_instructions_is_system_text():
    rendered = render_instructions(["One.", Prompt("Two.", seed=1), Message("user", "Example")])
    assert (rendered.system, rendered.settings.seed) == ("One.\n\nTwo.", 1)
    assert rendered.messages == (Message("user", "Example"),)
    assert render_instructions("Plain \ud800").system == "Plain \ufffd"


def test_an_outer_prompt_overrides_an_inner_one():
    inner = Prompt("Hi", model="a", strategy="xml", temperature=1, stop="END")
    rendered = render(Prompt(inner, model="b", temperature=0))
    assert (rendered.model, rendered.strategy) == ("b", "xml")
    assert rendered.settings == Settings(temperature=0, stop=("END",))


def test_openai_style_messages_are_read_with_their_images_calls_and_results():
    url = "data:image/gif;base64," + base64.b64encode(b"gif").decode()
    calls = [{"id": id, "function": {"name": "add", "arguments": '{"a": 1}'}} for id in "xy"]
    rendered = render(
        [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]},
            {"role": "assistant", "content": None, "tool_calls": calls},
            {"role": "tool", "tool_call_id": "x", "content": "1"},
            {"role": "tool", "tool_call_id": "y", "content": [{"type": "text", "text": "2"}]},
        ]
    )
    assert rendered.system == "Be brief."
    assert [message.content for message in rendered.messages] == [
        (Image(b"gif", "image/gif"),),
        (ToolCall("x", "add", {"a": 1}), ToolCall("y", "add", {"a": 1})),
        (ToolResult("x", "add", (Text("1"),)), ToolResult("y", "add", (Text("2"),))),
    ]


def test_two_components_may_bring_the_same_tool():
    assert len(render([desk(False), desk(True)]).tools) == 1


def circular():
    nodes = []
    nodes.append(nodes)
    return nodes


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: 42, "type int"),
        (lambda: System, "Call it"),
        (lambda: Prompt(temprature=1), "Did you mean 'temperature'"),
        (lambda: Message("human", "Hi"), "Known: assistant, system, tool, user"),
        (lambda: {"content": "Hi"}, "lacks 'role'"),
        (lambda: {"role": "tool", "tool_call_id": "x", "content": "1"}, "an earlier call"),
        (lambda: {"role": "user", "content": [{"type": "video"}]}, "type 'video'"),
        (lambda: {"role": "assistant", "tool_calls": [{"id": "1", "function": None}]}, "Each of"),
        (lambda: {"role": "assistant", "tool_calls": [{"id": [], "function": {}}]}, "needs an id"),
        (
            lambda: {
                "role": "user",
                "content": {"type": "image_url", "image_url": "data:;base64,-_-_"},
            },
            "not base64",
        ),
        (lambda: System(Image(b"png")), "Put it in a Message"),
        (lambda: Image("cat.png"), "bytes of a file"),
        (lambda: [find_order, InlineTool("find_order", "Another.")], "two tools named"),
        (lambda: Param("city", "The city."), "type comes before the description"),
        (lambda: Param("city", Settings), "not a plain JSON type"),
        (lambda: Param("unit", enum="cf"), "list of values"),
        (lambda: InlineTool("t", Param("a")), "description before"),
        (lambda: InlineTool("t", "", Param("a"), Param("a")), "unique names"),
        (lambda: InlineTool("t", "", handler=tool(find_order, approval=True)), "a tool already"),
        (circular, "hold itself"),
    ],
)
def test_a_mistake_in_a_prompt_is_explained(build, words):
    with pytest.raises(ConfigError, match=words):
        render(build())


def test_half_a_character_in_a_call_or_a_file_name_is_replaced():
    file = {"type": "file", "file": {"file_data": "data:a/b;base64,aGk=", "filename": "\ud800"}}
    call = {"id": "1", "function": {"name": "f", "arguments": {"a": "\ud800"}}}
    written = [{"role": "user", "content": [file]}, {"role": "assistant", "tool_calls": [call]}]
    asked, answered = render(written).messages
    assert (asked.parts[0].name, answered.parts[0].arguments) == ("\ufffd", {"a": "\ufffd"})


def test_a_run_takes_text_blocks_or_a_user_message():
    image = Image(url="https://example.com/cat.png")
    assert user_message("a\ud800") == user_message(Message("user", ["a\ufffd"]))
    assert user_message(["Look", image]).content == (Text("Look"), image)


@pytest.mark.parametrize(
    "prompt", ["", " \n", None, [], 7, b"x", Message("assistant", "Hi"), [ToolCall("1", "f", {})]]
)
def test_a_run_refuses_anything_else(prompt):
    with pytest.raises(ConfigError):
        user_message(prompt)


def test_params_become_a_schema():
    declared = InlineTool(
        "forecast",
        "The weather.",
        Param("city", str, "Where."),
        Param("days", "integer", required=False),
        None,
        Param("facts", list[str], enum=["wind", "rain"]),
    )
    assert declared.spec.parameters == {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where."},
            "days": {"type": "integer"},
            "facts": {"type": "array", "items": {"type": "string", "enum": ["wind", "rain"]}},
        },
        "required": ["city", "facts"],
        "additionalProperties": False,
    }


async def test_a_handler_gets_validated_arguments_by_keyword_and_the_context():
    def handler(context: Context, unit, days=1):
        return f"{context.deps} {unit} {days}"

    params = Param("unit", enum=["C", "F"]), Param("days", int, required=False)
    declared = InlineTool("forecast", "", params, handler=handler)
    assert await declared.execute(declared.validate({"unit": "C"}), Context(deps="x")) == "x C 1"
    with pytest.raises(ToolError, match="unit"):
        declared.validate({"unit": "K"})


def test_an_image_gets_the_type_that_its_bytes_show():
    photo, unknown = b"\xff\xd8\xff\xe0" + bytes(20), bytes(20)
    (message,) = render([Image(photo, name="cat.jpg"), Image(unknown, "image/heic")]).messages
    assert message.parts == (
        Image(photo, "image/jpeg", name="cat.jpg"),
        Image(unknown, "image/heic"),
    )
