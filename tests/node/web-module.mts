// Uses Treadle's JavaScript module through its types: node web-module.mts URL.
import { ChatError, createChat } from "../../src/treadle/web/static/treadle.js";
import type { Snapshot } from "../../src/treadle/web/static/treadle.js";

declare const process: { argv: string[] };

const chat = createChat({
  url: process.argv[2],
  headers: async () => ({ authorization: "Bearer alice" }),
  last: 2,
  tools: { locate: () => ({ city: "Oslo" }) },
});
const unsubscribe = chat.subscribe(() => {});

async function until(holds: (snapshot: Snapshot) => boolean): Promise<Snapshot> {
  for (let tries = 0; tries < 3000; tries++) {
    if (holds(chat.getSnapshot())) return chat.getSnapshot();
    await new Promise((resolve) => setTimeout(resolve, 10));
  }
  throw new Error(`It stayed at ${JSON.stringify(chat.getSnapshot())}`);
}

await Promise.all([chat.run("First \ud83d"), chat.run("Second")]);
const waiting = await until(({ pending }) => pending[0]?.kind === "approval");
await chat.approve(waiting.pending[0].id);
const late = await chat.approve(waiting.pending[0]).catch((error: ChatError) => error.status);
const done = await until(({ phase }) => phase === "complete");
const stable = done === chat.getSnapshot() && Object.isFrozen(done);

chat.open(done.session);
const { earlier } = await until(({ connection }) => connection === "live");
while (chat.getSnapshot().earlier) await chat.loadEarlier();
const { messages } = chat.getSnapshot();
const acted = await chat.act<number>("double", 21);
const sessions = (await chat.sessions()).length;
await chat.reset();
unsubscribe();

console.log(
  JSON.stringify({
    texts: messages.map((message) => (message.role === "tool" ? message.result : message.text)),
    fields: Object.keys(done),
    fresh: chat.getSnapshot() === chat.getServerSnapshot(),
    ...{ late, stable, earlier, acted, sessions },
  }),
);
