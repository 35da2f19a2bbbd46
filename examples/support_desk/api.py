"""The app's own routes and rules. Treadle adds the `expose` lines, and `principal_of`."""

import sqlite3
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Request
from pydantic import BaseModel, Field

from treadle.routes import expose, principal_of

from .database import Database

router = APIRouter()


class User(BaseModel):
    id: str
    is_manager: bool


class Summary(BaseModel):
    id: int
    subject: str


class Reply(BaseModel):
    author: str
    text: str


class Ticket(Summary):
    owner: str
    card: str
    paid_cents: int
    refunded_cents: int
    replies: list[Reply]


class NewReply(BaseModel):
    text: str = Field(min_length=1, max_length=5000)


class NewRefund(BaseModel):
    cents: int = Field(gt=0)
    reason: str = Field(max_length=500)


class Refund(NewRefund):
    id: int


def token_of(request: Request) -> str:
    bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
    return bearer or request.cookies.get("desk", "")


def database(request: Request) -> Database:
    return request.app.state.database


def current_user(request: Request) -> User:
    if principal := principal_of(request):  # A tool call, in this process.
        row = database(request).user(id=principal.id)
    else:
        row = database(request).user(token=token_of(request))
    if not row:
        raise HTTPException(401, "Sign in first.")
    return User(**row)


CurrentUser = Annotated[User, Depends(current_user)]
Storage = Annotated[Database, Depends(database)]
TicketId = Annotated[int, Field(ge=1, lt=2**63)]


def own_ticket(db: sqlite3.Connection, id: int, user: User) -> Ticket:
    row = db.execute("SELECT * FROM tickets WHERE id = ?", (id,)).fetchone()
    if not row or not (user.is_manager or row["owner"] == user.id):
        raise HTTPException(404, f"You have no ticket {id}.")
    replies = db.execute("SELECT author, text FROM replies WHERE ticket = ?", (id,))
    [refunded] = db.execute("SELECT total(cents) FROM refunds WHERE ticket = ?", (id,)).fetchone()
    return Ticket(**row, refunded_cents=refunded, replies=[Reply(**reply) for reply in replies])


@router.get("/tickets")
@expose("tickets.list")
def list_tickets(user: CurrentUser, storage: Storage) -> list[Summary]:
    """List the user's tickets."""
    with storage.transaction() as db:
        rows = db.execute("SELECT * FROM tickets WHERE owner = ? OR ?", (user.id, user.is_manager))
        return [Summary(**row) for row in rows]


@router.get("/tickets/{id}")
@expose("tickets.show", redact_result=["card"])
def show_ticket(id: TicketId, user: CurrentUser, storage: Storage) -> Ticket:
    """Show a ticket, with what was paid and refunded."""
    with storage.transaction() as db:
        return own_ticket(db, id, user)


@router.post("/tickets/{id}/replies", status_code=201)
@expose("tickets.reply")
def reply(id: TicketId, new: NewReply, user: CurrentUser, storage: Storage) -> Reply:
    """Add a message to a ticket."""
    with storage.transaction(writing=True) as db:
        own_ticket(db, id, user)
        db.execute("INSERT INTO replies VALUES (?, ?, ?)", (id, user.id, new.text))
    return Reply(author=user.id, text=new.text)


@router.post("/tickets/{id}/refunds", status_code=201)
@expose(
    "refunds.create",
    approval=True,
    summary=lambda id, cents: f"Refund ${int(cents) / 100:,.2f} on ticket {id}",
    on_message="keep",
    idempotent=True,
)
def refund(
    id: TicketId,
    new: NewRefund,
    idempotency_key: Annotated[str, Header()],
    request: Request,
    user: CurrentUser,
    storage: Storage,
) -> Refund:
    """Send money back for a ticket. A manager is asked first."""
    if not (user.is_manager or principal_of(request)):  # A tool call has had its approval.
        raise HTTPException(403, "Only a manager can refund directly. Ask the support agent.")
    with storage.transaction(writing=True) as db:
        ticket, key = own_ticket(db, id, user), f"{id}/{idempotency_key}"
        if earlier := db.execute("SELECT * FROM refunds WHERE key = ?", (key,)).fetchone():
            return Refund(**earlier)
        if new.cents > (left := ticket.paid_cents - ticket.refunded_cents):
            raise HTTPException(409, f"Only {left} cents are left to refund.")
        insert = "INSERT INTO refunds VALUES (NULL, ?, ?, ?, ?) RETURNING *"
        return Refund(**db.execute(insert, (id, new.cents, new.reason, key)).fetchone())


def create_api(path: Path = Path("desk.db")) -> FastAPI:
    app = FastAPI(title="Support desk")
    app.state.database = Database(path)
    app.include_router(router)
    return app
