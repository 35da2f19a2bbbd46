// The real AG-UI client with tools and a state of its own: node ag-ui-shared.mjs URL... TEXT...
// Each request goes to the next URL. Prints what the client ends up with.
import { HttpAgent } from "@ag-ui/client";

const given = process.argv.slice(2);
const [urls, texts] = [true, false].map((is) => given.filter((it) => it.startsWith("http") === is));
const headers = { authorization: "Bearer alice" };
const agent = new HttpAgent({ url: urls[0], threadId: "t", headers, initialState: { items: ["tea"] } });
const parameters = { type: "object", properties: { colour: { type: "string" } } };
const tools = ["paint", "add"].map((name) => ({ name, description: "The client's.", parameters }));
const [ran, asked] = [[], []];
let requests = 0;

function run(more) {
  agent.url = urls[requests++ % urls.length];
  return agent.runAgent({ tools, ...more });
}

for (const text of texts) {
  agent.addMessage({ id: `m${requests}`, role: "user", content: text });
  await run();
  for (let round = 0; round < 5; round++) {
    const call = agent.messages.at(-1).toolCalls?.at(-1);
    const payload = { approved: true };
    const resume = agent.pendingInterrupts.map((it) => ({ interruptId: it.id, status: "resolved", payload }));
    if (resume.length) {
      asked.push(call.function.name);
      await run({ resume });
    } else if (call?.function.name === "paint") {
      ran.push(JSON.parse(call.function.arguments));
      agent.addMessage({ id: `r${requests}`, role: "tool", toolCallId: call.id, content: "Painted." });
      await run();
    } else break;
  }
}
const said = agent.messages.filter((it) => it.role === "assistant" && it.content).map((it) => it.content);
console.log(JSON.stringify({ state: agent.state, ran, asked, said }));
