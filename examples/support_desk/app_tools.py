"""The app's tools, as types. Written by `treadle codegen`. Do not edit."""

# fmt: off
# ruff: noqa
# mypy: disable-error-code="no-any-return"

from typing import (
    TYPE_CHECKING, Any, Generic, Literal, Never, NotRequired, TypeAlias, TypedDict, TypeVar,
    overload,
)

from fastapi import FastAPI
from treadle import Agent, Principal
from treadle.routes import RouteTool
from treadle.routes.typed import BaseGrants, call as _call

ToolName: TypeAlias = Literal["refunds.create", "tickets.list", "tickets.reply", "tickets.show"]

_Name = TypeVar("_Name", bound=ToolName)
_Granted = TypeVar("_Granted", bound=ToolName)


class RefundsCreateInput(TypedDict):
    id: int
    cents: int
    reason: str


class RefundsCreateResult(TypedDict):
    cents: int
    reason: str
    id: int


class TicketsListInput(TypedDict):
    pass


class Summary(TypedDict):
    id: int
    subject: str


TicketsListResult: TypeAlias = list[Summary]


class TicketsReplyInput(TypedDict):
    id: int
    text: str


class TicketsReplyResult(TypedDict):
    author: str
    text: str


class TicketsShowInput(TypedDict):
    id: int


class Reply(TypedDict):
    author: str
    text: str


class TicketsShowResult(TypedDict):
    id: int
    subject: str
    owner: str
    card: str
    paid_cents: int
    refunded_cents: int
    replies: list[Reply]


class Grants(BaseGrants, Generic[_Granted]):
    """An agent's scopes, and the names of the tools that they grant."""

    if TYPE_CHECKING:
        def tool(self, name: _Name) -> "Grants[_Granted | _Name]": ...
        def read_only(self) -> 'Grants[_Granted | Literal["tickets.list", "tickets.show"]]': ...
        @overload
        def prefix(self, prefix: Literal["refunds"]) -> 'Grants[_Granted | Literal["refunds.create"]]': ...
        @overload
        def prefix(self, prefix: Literal["tickets"]) -> 'Grants[_Granted | Literal["tickets.list", "tickets.reply", "tickets.show"]]': ...
        def prefix(self, prefix: Any) -> Any: ...
        def tools(
            self, app: FastAPI, name: _Granted, /, *names: _Granted, **options: Any
        ) -> list[RouteTool]: ...


grant: "Grants[Never]" = Grants()


@overload
async def call(
    agent: Agent[Any], name: Literal["refunds.create"], arguments: RefundsCreateInput,
    *, principal: Principal | None = None,
) -> RefundsCreateResult: ...
@overload
async def call(
    agent: Agent[Any], name: Literal["tickets.list"], arguments: TicketsListInput,
    *, principal: Principal | None = None,
) -> TicketsListResult: ...
@overload
async def call(
    agent: Agent[Any], name: Literal["tickets.reply"], arguments: TicketsReplyInput,
    *, principal: Principal | None = None,
) -> TicketsReplyResult: ...
@overload
async def call(
    agent: Agent[Any], name: Literal["tickets.show"], arguments: TicketsShowInput,
    *, principal: Principal | None = None,
) -> TicketsShowResult: ...
async def call(
    agent: Agent[Any], name: str, arguments: Any,
    *, principal: Principal | None = None,
) -> Any:
    return await _call(agent, name, arguments, principal)
