"""Real data frames, arrays and ORMs, as results and as parameters."""

import json
import subprocess
import sys
from datetime import date

import numpy
import pandas
import pytest
import sqlalchemy
import sqlmodel
from sqlalchemy import orm

from treadle import ToolError
from treadle.plugins.kit import text_of, to_content
from treadle.tools.shapes import Shape


def text(value):
    return text_of(to_content(value))


FRAME = pandas.DataFrame({"tea": ["green", "black"], "tins": [3, 4]})


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (FRAME, [{"tea": "green", "tins": 3}, {"tea": "black", "tins": 4}]),
        (FRAME.set_index("tea")[:1], [{"tea": "green", "tins": 3}]),
        (FRAME.set_index("tea")["tins"], {"green": 3, "black": 4}),
        (pandas.Series([1, 2], ["a", "a"]), [{"a": 1}, {"a": 2}]),
        (numpy.array([(1, 2.5)], [("n", int), ("kg", float)]), [{"n": 1, "kg": 2.5}]),
        (numpy.array(["2031-02-03T04"], "datetime64[ns]"), ["2031-02-03T04:00:00.000000000"]),
    ],
)
def test_a_table_keeps_its_rows_and_labels(table, expected):
    assert json.loads(text(table)) == expected


def test_a_query_gives_its_rows_without_their_secrets():
    class Base(orm.DeclarativeBase): ...

    class Member(Base):
        __tablename__ = "member"
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
        password: orm.Mapped[str]

    Base.metadata.create_all(engine := sqlalchemy.create_engine("sqlite://"))
    with orm.Session(engine) as db:
        db.add(member := Member(id=7, password="plum"))
        db.commit()
        assert json.loads(text(member))["id"] == 7
        assert json.loads(text(db.query(Member))) == [{"id": 7, "password": "[redacted]"}]
    engine.dispose()


def test_a_sqlmodel_row_keeps_its_secrets_too():
    class Login(sqlmodel.SQLModel, table=True):
        id: int = sqlmodel.Field(primary_key=True)
        hashed_password: str

    rows = [Login(id=3, hashed_password="plum")]
    assert json.loads(text(rows)) == [{"id": 3, "hashed_password": "[redacted]"}]


def test_a_sqlmodel_table_is_validated():
    class Visit(sqlmodel.SQLModel, table=True):
        id: int | None = sqlmodel.Field(None, primary_key=True)
        on: date

    shape = Shape(list[Visit])
    assert shape.convert([{"on": "2031-02-03"}])[0].on == date(2031, 2, 3)
    with pytest.raises(ToolError, match=r"`\[0\].on` is not valid"):
        shape.convert([{"on": "soon"}])


DJANGO = """
import asyncio, django
from django.conf import settings
from django.core.management import call_command
from treadle import Agent, ScriptedModel

database = {"ENGINE": "django.db.backends.sqlite3", "NAME": "app.db"}
settings.configure(DATABASES={"default": database}, INSTALLED_APPS=["django.contrib.contenttypes"])
django.setup()
call_command("migrate", verbosity=0)
from django.contrib.contenttypes.models import ContentType

def kinds():
    return ContentType.objects.all()

print(asyncio.run(Agent(ScriptedModel(), tools=[kinds]).call("kinds", {})).text)
"""


def test_a_lazy_query_is_read_off_the_event_loop(tmp_path):
    said = subprocess.check_output([sys.executable, "-c", DJANGO], cwd=tmp_path)
    assert json.loads(said) == [{"id": 1, "app_label": "contenttypes", "model": "contenttype"}]
