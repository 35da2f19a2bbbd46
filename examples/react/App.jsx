import { useState, useSyncExternalStore } from "react";
import { createRoot } from "react-dom/client";
import { createChat } from "treadle";

const chat = createChat({
  url: "/chat",
  tools: { local_time: () => new Date().toString() },
});

function Message({ message }) {
  switch (message.role) {
    case "assistant":
      // The server renders the Markdown, and escapes all that the model wrote.
      return <div dangerouslySetInnerHTML={{ __html: message.html }} />;
    case "tool":
      return <p><code>{message.name}</code>: {message.status}</p>;
    default:
      return <p><b>{message.text}</b></p>;
  }
}

function App() {
  const state = useSyncExternalStore(chat.subscribe, chat.getSnapshot, chat.getServerSnapshot);
  const [problem, setProblem] = useState("");
  const busy = state.phase === "thinking" || state.phase === "tool-calling";
  const attempt = (action) => action.then(() => setProblem(""), (error) => setProblem(error.message));

  return (
    <main>
      {state.messages.map((message) => <Message key={`${message.role} ${message.id}`} message={message} />)}
      {state.text && <p>{state.text}</p>}
      {state.pending.filter((request) => request.can_approve).map((request) => (
        <p key={request.id}>
          Run <code>{request.tool} {JSON.stringify(request.arguments)}</code>?{" "}
          <button onClick={() => attempt(chat.approve(request))}>Approve</button>{" "}
          <button onClick={() => attempt(chat.reject(request))}>Reject</button>
        </p>
      ))}
      <form action={(form) => attempt((busy ? chat.steer : chat.run)(form.get("text")))}>
        <input name="text" aria-label="Message" autoComplete="off" required />{" "}
        <button>Send</button>{" "}
        {(busy || state.phase === "waiting") && <button type="button" onClick={() => attempt(chat.abort())}>Stop</button>}
      </form>
      <p role="alert">{problem}</p>
    </main>
  );
}

createRoot(document.getElementById("root")).render(<App />);
