// Presses each client's stop button, wired as the manual shows: node stop.mjs URL ag-ui|vercel.
import { readFileSync } from "node:fs";
import { HttpAgent } from "@ag-ui/client";
import { AbstractChat, DefaultChatTransport } from "ai";

const [url, protocol] = process.argv.slice(2);
const page = readFileSync("../../docs/front-ends.md", "utf8");
const snippet = /```js\r?\n(const stopTurn.*?)```/s.exec(page)[1].replaceAll("/chat/api", `${url}/api`);

const state = {
  status: "ready",
  messages: [],
  pushMessage: (message) => state.messages.push(message),
  replaceMessage: (place, message) => (state.messages[place] = message),
  snapshot: (value) => structuredClone(value),
};
const useChat = (options) => new (class extends AbstractChat {})({ ...options, state });
const given = { HttpAgent, DefaultChatTransport, useChat };
const wire = new Function(...Object.keys(given), `${snippet}; return { agent, stopAgent, chat, stopChat };`);
const { agent, stopAgent, chat, stopChat } = wire(...Object.values(given));

const { send, said, stop } = {
  "ag-ui": {
    send: (content) => (agent.addMessage({ id: content, role: "user", content }), agent.runAgent()),
    said: () => agent.messages.filter((message) => message.role === "assistant").map(({ content }) => content),
    stop: stopAgent,
  },
  vercel: {
    send: (text) => chat.sendMessage({ text }),
    said: () => chat.messages.filter((message) => message.role === "assistant").map(({ parts }) => parts.at(-1)?.text),
    stop: stopChat,
  },
}[protocol];

const running = send("First");
while (!said()[0]) await new Promise((resolve) => setTimeout(resolve, 20));
await Promise.all([stop(), running]);
await send("Second");
if (chat.error) throw chat.error;
console.log(JSON.stringify(said()));
