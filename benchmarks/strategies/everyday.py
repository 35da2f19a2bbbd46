"""Sixty everyday requests over six small sets of tools, with no instructions.

A language model wrote the requests and labelled them. Prompts are tuned on `tuning` alone.
`everyday` has other tools and other requests, and is only for reporting.
"""

from benchmarks.strategies.bfcl import ANY_TEXT, Item
from treadle.types.settings import ToolSpec


def _tool(name, description, /, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    schema = {"type": "object", "properties": properties, "required": list(types)}
    return ToolSpec(name, description, schema)


def _call(name, /, **accepted):
    """An expected call. Each argument has one accepted value, or a list of them."""
    return {name: {key: it if isinstance(it, list) else [it] for key, it in accepted.items()}}


def _items(name, tools, requests):
    return [
        Item(f"{name}_{place}", [{"role": "user", "content": text}], tools, calls)
        for place, (text, *calls) in enumerate(requests)
    ]


DESK = _items(
    "desk",
    [
        _tool("count_words", "Count the words in a text.", text="string"),
        _tool("current_time", "Find out the date and the time."),
        _tool("get_weather", "Get the weather in a city.", city="string"),
    ],
    [
        ("What time is it?", _call("current_time")),
        ("What's today's date?", _call("current_time")),
        ("What's the weather in San Francisco?", _call("get_weather", city="San Francisco")),
        ("Do I need an umbrella in Leeds?", _call("get_weather", city="Leeds")),
        ("how many words is 'we ride at dawn'", _call("count_words", text=ANY_TEXT)),
        ("Is it cold in Tromso right now?", _call("get_weather", city="Tromso")),
        (
            "Compare the weather in Rome and Madrid.",
            _call("get_weather", city="Rome"),
            _call("get_weather", city="Madrid"),
        ),
        ("Hello!",),
        ("What is the capital of Australia?",),
        ("Write a two-line poem about autumn.",),
    ],
)
HOME = _items(
    "home",
    [
        _tool("set_light", "Switch a room's light on or off.", room="string", on="boolean"),
        _tool("indoor_temperature", "Read the thermometer in the house."),
        _tool("start_timer", "Start a countdown.", minutes="integer"),
        _tool("play_music", "Play a song, an album or an artist.", query="string"),
    ],
    [
        ("Turn off the kitchen light.", _call("set_light", room="kitchen", on=False)),
        ("It's too dark in the garage.", _call("set_light", room="garage", on=True)),
        ("How warm is it in here?", _call("indoor_temperature")),
        ("Give me 12 minutes for the pasta.", _call("start_timer", minutes=12)),
        ("I'd like to hear some Nina Simone", _call("play_music", query="Nina Simone")),
        ("what's the temperature inside", _call("indoor_temperature")),
        (
            "Switch on the bedroom light and set a timer for 20 minutes.",
            _call("set_light", room="bedroom", on=True),
            _call("start_timer", minutes=20),
        ),
        ("Good morning, how are you?",),
        ("Who invented the light bulb?",),
        ("How do you say 'thank you' in Italian?",),
    ],
)
SHOP = _items(
    "shop",
    [
        _tool("find_order", "Look an order up.", order_id="integer"),
        _tool("cancel_order", "Cancel an order.", order_id="integer"),
        _tool("check_stock", "See how many of a product are in stock.", product="string"),
        _tool("opening_hours", "Get the shop's opening hours."),
    ],
    [
        ("Where is my order 5521?", _call("find_order", order_id=5521)),
        ("I don't want order 318 any more.", _call("cancel_order", order_id=318)),
        ("Do you have any kettles left?", _call("check_stock", product=["kettle", "kettles"])),
        ("When do you close?", _call("opening_hours")),
        ("Are you open on Sundays?", _call("opening_hours")),
        ("Has 7740 shipped yet?", _call("find_order", order_id=7740)),
        (
            "Please cancel orders 61 and 62.",
            _call("cancel_order", order_id=61),
            _call("cancel_order", order_id=62),
        ),
        ("Thanks, that's all.",),
        ("What does 'refurbished' mean?",),
        ("Tell me a joke.",),
    ],
)
MONEY = _items(
    "money",
    [
        _tool("get_balance", "Get the balance of the user's account."),
        _tool("send_money", "Send money to a person.", to="string", amount="number"),
        _tool("share_price", "Get the latest price of a share.", ticker="string"),
    ],
    [
        ("How much money do I have?", _call("get_balance")),
        ("Am I overdrawn?", _call("get_balance")),
        ("Pay Marta 45 dollars.", _call("send_money", to="Marta", amount=45)),
        ("What's NVDA trading at?", _call("share_price", ticker="NVDA")),
        ("could you transfer 12.50 to Idris", _call("send_money", to="Idris", amount=12.5)),
        ("How is MSFT doing today?", _call("share_price", ticker="MSFT")),
        (
            "Get me the prices of AAPL and TSLA.",
            _call("share_price", ticker="AAPL"),
            _call("share_price", ticker="TSLA"),
        ),
        ("Hi there",),
        ("Explain compound interest in one sentence.",),
        ("How many days are in a leap year?",),
    ],
)
OFFICE = _items(
    "office",
    [
        _tool("list_meetings", "List today's meetings."),
        _tool("add_task", "Add a task to the to-do list.", title="string"),
        _tool("find_phone", "Find a colleague's phone number.", name="string"),
        _tool("unread_mail", "Fetch the unread emails."),
    ],
    [
        ("What's on my calendar?", _call("list_meetings")),
        ("Am I free this afternoon?", _call("list_meetings")),
        ("Remind me to renew the insurance.", _call("add_task", title=ANY_TEXT)),
        ("What's Priya's number?", _call("find_phone", name="Priya")),
        ("Anything new in my inbox?", _call("unread_mail")),
        ("I need to ring Tomas.", _call("find_phone", name="Tomas")),
        ("Show my meetings and my unread mail.", _call("list_meetings"), _call("unread_mail")),
        ("Who are you?",),
        ("Give me a synonym for 'urgent'.",),
        ("Why is the sky blue?",),
    ],
)
TRAVEL = _items(
    "travel",
    [
        _tool("flight_status", "Get the status of a flight.", flight="string"),
        _tool("find_hotels", "Search for hotels in a city.", city="string"),
        _tool("next_train", "Find the next train.", origin="string", destination="string"),
        _tool("my_location", "Find out where the user is."),
    ],
    [
        ("Is BA117 on time?", _call("flight_status", flight="BA117")),
        ("I need somewhere to sleep in Porto.", _call("find_hotels", city="Porto")),
        (
            "When's the next train from Bern to Basel?",
            _call("next_train", origin="Bern", destination="Basel"),
        ),
        ("Where am I?", _call("my_location")),
        ("has flight LH400 landed", _call("flight_status", flight="LH400")),
        ("Any good hotels in Kyoto?", _call("find_hotels", city="Kyoto")),
        (
            "Check flight AF22 and find me a hotel in Lyon.",
            _call("flight_status", flight="AF22"),
            _call("find_hotels", city="Lyon"),
        ),
        ("Great, thank you so much!",),
        ("What language do they speak in Brazil?",),
        ("What is jet lag?",),
    ],
)
HALVES = {"tuning": DESK + SHOP + OFFICE, "everyday": HOME + MONEY + TRAVEL}
