"""Putting calls together from the fragments of a Chat stream, however a server cuts them."""

from msgspec import Struct

from treadle.models.arguments import holds, is_whole, read_arguments
from treadle.models.builder import Block, ReplyBuilder
from treadle.models.protocols.base import Json, arguments_text


class Function(Struct, gc=False):
    name: str | None = None
    arguments: object = None


class Call(Struct, gc=False):
    index: int | None = None
    id: str | int | None = None
    function: Function | None = None
    extra_content: Json | None = None


class Calls:
    """Servers omit the index or repeat 0, and omit, repeat, split or change ids and names."""

    def __init__(self, reply: ReplyBuilder) -> None:
        self.reply = reply
        self.by_index: dict[int | None, Block] = {}
        self._by_id: dict[tuple[int | None, str], Block] = {}
        self._started: list[Block] = []

    def add(self, call: Call) -> None:
        function = call.function or Function()
        name, id = function.name or "", str(call.id or "")
        name, piece = self.reply.real_name(name), arguments_text(function.arguments)
        block = self._by_id.get((call.index, id)) or self.by_index.get(call.index)
        if block is None and not name and self._started and id in ("", self._started[-1].id):
            # If an earlier call still lacks arguments, a fragment with no id may be either's.
            is_clear = id or all(each.pieces for each in self._started[:-1])
            block = self._started[-1] if is_clear else None
        if block is None and not (name or id or piece):
            return
        if block and block.name:
            is_same_call = bool(block.id) and id in ("", block.id)
            if name and name != block.name:
                if is_same_call and call.index is not None and not block.pieces:
                    whole = name if name.startswith(block.name) else block.name + name
                    block.name = self.reply.real_name(whole)
                else:
                    block = None
            elif piece.lstrip().startswith("{"):
                has_own_head = bool(name and (id or call.index is None)) and not is_same_call
                if _is_full(block):
                    if not _is_sent_again(block, piece, is_same_call, has_own_head):
                        name, block = block.name, None
                elif has_own_head and id and block.id and (block.pieces or call.index is None):
                    block = None
            elif name and not piece:
                is_new = bool(id and block.id and not is_same_call)
                is_bare = not id and call.index is None and (_is_full(block) or not block.pieces)
                if is_new or is_bare:
                    block = None
                elif _is_full(block):
                    # A repeat, or the head of another call. The next fragment will show which.
                    self.by_index.pop(call.index, None)
                    return
        if block is None:
            self._started.append(block := self.reply.start("call", name, id))
        block.name, block.id = block.name or name, block.id or id
        self.by_index[call.index] = block
        if id:
            self._by_id[call.index, id] = block
        if piece:
            self.reply.arguments(block, piece)
        if call.extra_content:
            block.state = {"extra_content": call.extra_content}

    def restate(self, calls: list[Call]) -> None:
        """Take the calls of a message that repeats the reply. The stream may have lacked some."""
        streamed = list(self._started)
        by_id = {block.id: block for block in streamed if block.id}
        for place, call in enumerate(calls):
            function, id = call.function or Function(), str(call.id or "")
            block = streamed[place] if place < len(streamed) else None
            if block is None or block.id != id:
                block = by_id.get(id, block)
            if block is None or block.name != self.reply.real_name(function.name or block.name):
                # Beside streamed calls it gets no name, since one of them may be the same call.
                block = self.reply.start("call", "" if streamed else function.name or "", id)
            self.reply.whole_arguments(block, arguments_text(function.arguments))

    def finish(self) -> None:
        """Undo what servers add to arguments: a `{}` at either end, repeats and snapshots."""
        for block in self._started:
            pieces = block.pieces
            if len(pieces) < 2 or not (pieces[0] == "{}" or pieces[-1].startswith("{")):
                continue
            if pieces[0] == "{}":
                del pieces[0]
            earlier, last = "".join(pieces[:-1]), pieces[-1]
            if is_whole(earlier) and is_whole(last):
                self.reply.whole_arguments(block, pieces.pop())
            elif self.reply.finish_reason == "stop" and all(map(last.startswith, pieces)):
                block.pieces = [last] if is_whole(last) else pieces


def _is_full(block: Block) -> bool:
    pieces = block.pieces
    return bool(pieces) and pieces[-1].rstrip().endswith("}") and is_whole("".join(pieces).strip())


def _is_sent_again(block: Block, piece: str, is_same_call: bool, has_own_head: bool) -> bool:
    """Whether `piece` gives this call's arguments anew. Taken for another, it would run twice."""
    earlier, later = read_arguments("".join(block.pieces)), read_arguments(piece)
    if earlier == {} != later and not has_own_head:  # The `{}` only held their place.
        return True
    return is_same_call and (holds(earlier, later) or holds(later, earlier))
