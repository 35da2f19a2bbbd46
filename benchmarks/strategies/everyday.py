"""140 everyday requests over 14 small sets of tools, with no instructions.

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
CAR = _items(
    "car",
    [
        _tool("fuel_level", "Read how much fuel is in the car's tank."),
        _tool("navigate", "Start directions to a place.", destination="string"),
        _tool("set_window", "Open or close a window.", window="string", open="boolean"),
        _tool("tune_radio", "Tune the radio to an FM frequency.", frequency="number"),
    ],
    [
        ("How much fuel is left?", _call("fuel_level")),
        ("Am I running low on petrol?", _call("fuel_level")),
        ("Take me to Utrecht.", _call("navigate", destination=["Utrecht", "Utrecht, Netherlands"])),
        (
            "The rain is coming in through the passenger window.",
            _call(
                "set_window",
                window=[
                    "passenger",
                    "passenger window",
                    "the passenger window",
                    "passenger side",
                    "passenger side window",
                    "front passenger",
                    "front passenger window",
                    "passenger front",
                ],
                open=False,
            ),
        ),
        ("put 98.5 on", _call("tune_radio", frequency=98.5)),
        (
            "I have to get to Cardiff.",
            _call("navigate", destination=["Cardiff", "Cardiff, Wales", "Cardiff, UK"]),
        ),
        (
            "Check the fuel and tune the radio to 101.1.",
            _call("fuel_level"),
            _call("tune_radio", frequency=101.1),
        ),
        ("Hey, nice to meet you.",),
        ("What does FM stand for?",),
        ("Write a one-line birthday message for my aunt.",),
    ],
)
LIBRARY = _items(
    "library",
    [
        _tool("find_book", "See whether the library has a book.", title="string"),
        _tool("my_loans", "List the books the user has borrowed, with their due dates."),
        _tool("reserve_desk", "Reserve a study desk for today.", desk="integer"),
    ],
    [
        ("Do you have Middlemarch?", _call("find_book", title="Middlemarch")),
        ("Which books have I got out?", _call("my_loans")),
        ("Is anything of mine overdue?", _call("my_loans")),
        ("Reserve desk 14 for me.", _call("reserve_desk", desk=14)),
        ("i'm looking for Things Fall Apart", _call("find_book", title="Things Fall Apart")),
        ("Could you keep desk 3 free for me today?", _call("reserve_desk", desk=3)),
        (
            "See if you have Dracula and Jane Eyre.",
            _call("find_book", title="Dracula"),
            _call("find_book", title="Jane Eyre"),
        ),
        ("You've been a big help, bye!",),
        ("What's the difference between a novel and a novella?",),
        ("Which planet is the largest?",),
    ],
)
FITNESS = _items(
    "fitness",
    [
        _tool("steps_today", "Get the number of steps the user has taken today."),
        _tool("log_weight", "Record the user's weight.", kilograms="number"),
        _tool("book_class", "Book a place in the next gym class of a kind.", activity="string"),
        _tool("heart_rate", "Measure the user's heart rate."),
    ],
    [
        ("How many steps have I done?", _call("steps_today")),
        ("Have I been walking much today?", _call("steps_today")),
        ("Log my weight as 68 kg.", _call("log_weight", kilograms=68)),
        ("the scales said 81.4 kilos this morning, note that", _call("log_weight", kilograms=81.4)),
        (
            "I'd like to join the next yoga class.",
            _call("book_class", activity=["yoga", "yoga class"]),
        ),
        ("What's my pulse?", _call("heart_rate")),
        (
            "Sign me up for pilates and tell me my heart rate.",
            _call("book_class", activity=["pilates", "pilates class"]),
            _call("heart_rate"),
        ),
        ("Good evening!",),
        ("Which country does yoga come from?",),
        ("Give me three words that rhyme with 'cake'.",),
    ],
)
COMPUTER = _items(
    "computer",
    [
        _tool("battery_level", "Read the charge of the laptop's battery."),
        _tool("open_app", "Open an application.", name="string"),
        _tool("set_brightness", "Set the brightness of the screen.", percent="integer"),
        _tool("print_file", "Send a file to the printer.", filename="string"),
    ],
    [
        ("Open Firefox.", _call("open_app", name=["Firefox", "Mozilla Firefox"])),
        ("How's the battery doing?", _call("battery_level")),
        ("Do I need to plug the laptop in yet?", _call("battery_level")),
        ("dim the screen to 30%", _call("set_brightness", percent=30)),
        ("I need lease.pdf on paper.", _call("print_file", filename="lease.pdf")),
        (
            "Can you bring up the calculator?",
            _call("open_app", name=["calculator", "the calculator", "calculator app", "calc"]),
        ),
        (
            "Print menu.docx and poster.png.",
            _call("print_file", filename="menu.docx"),
            _call("print_file", filename="poster.png"),
        ),
        ("How's your day going?",),
        ("In a sentence, how does a battery store energy?",),
        ("Make this more polite: 'You are in my seat.'",),
    ],
)
GARDEN = _items(
    "garden",
    [
        _tool("soil_moisture", "Read how moist the soil in the garden is."),
        _tool("run_sprinkler", "Run the lawn sprinkler for a while.", minutes="integer"),
        _tool("set_gate_lock", "Lock or unlock the garden gate.", locked="boolean"),
        _tool("order_seeds", "Order a packet of seeds of a plant.", plant="string"),
    ],
    [
        ("How damp is the soil?", _call("soil_moisture")),
        ("Has the ground dried out yet?", _call("soil_moisture")),
        ("Run the sprinkler for 25 minutes.", _call("run_sprinkler", minutes=25)),
        ("the grass could do with 8 minutes of water", _call("run_sprinkler", minutes=8)),
        ("My neighbour is at the gate and needs letting in.", _call("set_gate_lock", locked=False)),
        (
            "Could you get me a packet of basil seeds?",
            _call("order_seeds", plant=["basil", "basil seed", "basil seeds"]),
        ),
        (
            "Lock the gate and check the soil moisture.",
            _call("set_gate_lock", locked=True),
            _call("soil_moisture"),
        ),
        ("Nice talking to you, see you tomorrow.",),
        ("Why do some seeds have wings?",),
        ("Suggest a name for a ginger kitten.",),
    ],
)
HOTEL = _items(
    "hotel",
    [
        _tool("room_bill", "Get the charges on the guest's bill so far."),
        _tool("order_food", "Have a dish brought to the guest's room.", dish="string"),
        _tool("extend_stay", "Add nights to the guest's stay.", nights="integer"),
        _tool("wifi_password", "Get the password of the hotel's wifi."),
    ],
    [
        ("What do I owe so far?", _call("room_bill")),
        ("Was I charged for the minibar?", _call("room_bill")),
        ("what's the wifi password", _call("wifi_password")),
        (
            "Send a club sandwich up to my room.",
            _call("order_food", dish=["club sandwich", "a club sandwich", "one club sandwich"]),
        ),
        ("Please extend my stay by 3 nights.", _call("extend_stay", nights=3)),
        ("I'm not ready to leave, put me down for 2 more nights.", _call("extend_stay", nights=2)),
        (
            "Order me the lasagne and show me my bill.",
            _call("order_food", dish=["lasagne", "the lasagne", "lasagna", "the lasagna"]),
            _call("room_bill"),
        ),
        ("Hello, I hope you're well.",),
        ("In a sentence, what makes a password strong?",),
        ("Who painted the Mona Lisa?",),
    ],
)
POST = _items(
    "post",
    [
        _tool("track_parcel", "Find out where a parcel is.", code="string"),
        _tool("postage_price", "Get the price of posting a parcel.", kilograms="number"),
        _tool("buy_stamps", "Buy postage stamps.", count="integer"),
        _tool("last_collection", "Get the time of today's last collection from the postbox."),
    ],
    [
        ("Track parcel RK4821.", _call("track_parcel", code="RK4821")),
        ("I'm still waiting for ZP9037 to turn up.", _call("track_parcel", code="ZP9037")),
        ("how much to send a 2.5 kg box", _call("postage_price", kilograms=2.5)),
        ("I'll take 16 stamps, please.", _call("buy_stamps", count=16)),
        ("When is the last collection?", _call("last_collection")),
        ("How late can I post a letter and still have it go today?", _call("last_collection")),
        (
            "Give me the postage for a 1 kg parcel and for a 4 kg one.",
            _call("postage_price", kilograms=1),
            _call("postage_price", kilograms=4),
        ),
        ("Perfect, I appreciate it.",),
        ("What do you call someone who collects stamps?",),
        ("Fix the grammar: 'She don't like olives.'",),
    ],
)
SCHOOL = _items(
    "school",
    [
        _tool("lunch_menu", "Get today's menu in the school canteen."),
        _tool("get_homework", "Get the homework a pupil has been set.", pupil="string"),
        _tool("report_absence", "Tell the school that a pupil is absent today.", pupil="string"),
    ],
    [
        ("What's for lunch at school?", _call("lunch_menu")),
        ("Is the canteen doing anything vegetarian today?", _call("lunch_menu")),
        ("What homework does Amara have?", _call("get_homework", pupil="Amara")),
        ("has Felix been given any work to do tonight", _call("get_homework", pupil="Felix")),
        ("Mark Noor as absent today.", _call("report_absence", pupil="Noor")),
        ("Oscar has a cold and won't be coming in today.", _call("report_absence", pupil="Oscar")),
        (
            "Let the school know that Hana and Leo are both off today.",
            _call("report_absence", pupil="Hana"),
            _call("report_absence", pupil="Leo"),
        ),
        ("Hiya, happy Friday!",),
        ("How many sides does a hexagon have?",),
        ("Write a two-line rhyme about homework.",),
    ],
)
SETS = {
    "tuning": DESK + SHOP + OFFICE + HOME + MONEY + TRAVEL + CAR + LIBRARY + FITNESS + COMPUTER,
    "everyday": GARDEN + HOTEL + POST + SCHOOL,
}
