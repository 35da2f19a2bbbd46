export type Phase = "idle" | "thinking" | "tool-calling" | "waiting" | "complete" | "error";
export type Json = Readonly<Record<string, unknown>>;

export interface Attachment {
  readonly id: string;
  readonly name: string;
  readonly media_type: string;
  readonly size: number;
}

export interface Source {
  /** As a model or a tool gave it: check its scheme before you link to it. */
  readonly url: string;
  readonly title?: string;
}

interface Placed {
  readonly id: string;
  /** Counted from 0, so `fork(turn)` keeps all that came before its turn. Seeded history has -1. */
  readonly turn: number;
  /** Seconds since 1970. */
  readonly at: number;
}

export interface UserMessage extends Placed {
  readonly role: "user";
  readonly text: string;
  readonly attachments: readonly Attachment[];
  /** The program set it for this time, and the user did not write it. */
  readonly scheduled: boolean;
}

export interface AssistantMessage extends Placed {
  readonly role: "assistant";
  readonly text: string;
  /** `text` rendered as Markdown. It is safe to insert. */
  readonly html: string;
  readonly reasoning: string;
  readonly sources: readonly Source[];
  readonly attachments: readonly Attachment[];
}

export interface ToolMessage extends Placed {
  readonly role: "tool";
  readonly name: string;
  /** Redacted. `null` if they are unreadable, or if it is not known which to redact. */
  readonly arguments: Json | null;
  /** What runs it. A sub-agent's own session is `sub-` and this message's id. */
  readonly kind: "tool" | "agent" | "client" | "hosted" | "wait";
  /** The call whose tool made this one. */
  readonly parent: string | null;
  readonly status:
    | "queued" | "waiting" | "running" | "ok" | "error" | "invalid" | "denied" | "rate_limited"
    | "rejected" | "expired" | "not_run" | "interrupted" | "unknown";
  readonly result: string;
  readonly attachments: readonly Attachment[];
  readonly sources: readonly Source[];
  readonly duration: number;
  /** Set as soon as someone has decided, which may be before `status` changes. */
  readonly decision: "" | "approved" | "rejected" | "kept" | "answered" | "settled";
  readonly decided_by: string;
  /** Its tool's own words for it, once it has asked for approval. */
  readonly summary: string;
}

export interface Notice extends Placed {
  readonly role: "notice";
  readonly kind: "stopped" | "error" | "compacted" | "blocked" | "handoff" | "warning";
  readonly text: string;
}

export type Message = UserMessage | AssistantMessage | ToolMessage | Notice;

export interface Pending {
  readonly id: string;
  readonly session: string;
  readonly call_id: string;
  readonly tool: string;
  readonly arguments: Json;
  readonly principal: string | null;
  readonly asked_at: number;
  readonly expires_at: number;
  /** `answer`: the client runs the tool, and hands in its result. The last three are in `waits`. */
  readonly kind: "approval" | "answer" | "question" | "timer" | "signal" | "outcome";
  /** For a workflow's changed step: the logged one, whose result `keep` gives it. */
  readonly replaces: { readonly tool: string; readonly arguments: Json } | null;
  readonly reason: string;
  readonly agent: string;
  /** The call in its tool's own words. */
  readonly summary: string;
  /** If a sub-agent asks: what it was told to do. */
  readonly task: string;
  /** For whoever may approve: the arguments that `arguments` hides only by their names. */
  readonly unmasked: Json | null;
  readonly can_approve: boolean;
}

/** A request or a call in doubt, in anyone's session, and what came of it. */
export interface DeskEntry {
  readonly request: Omit<Pending, "can_approve">;
  readonly at: number;
  readonly state: "open" | "unsettled" | "closed";
  readonly decision: Exclude<ToolMessage["decision"], "settled">;
  readonly by: string;
  readonly reason: string;
  readonly edits: Json | null;
  readonly outcome: "" | ToolMessage["status"];
  /** What the tool said, if it failed. */
  readonly failure: string;
  readonly settled_by: string;
}

type Asked = DeskEntry["request"] | string;

export interface Snapshot {
  /** `null` until the first message is accepted. */
  readonly session: string | null;
  readonly seq: number;
  readonly phase: Phase;
  readonly messages: readonly Message[];
  /** How many older messages `loadEarlier` has yet to fetch. */
  readonly earlier: number;
  /** Sent, and not yet taken by a turn. */
  readonly queued: readonly UserMessage[];
  /** Set for a later time, which is their `at`. */
  readonly scheduled: readonly UserMessage[];
  /** The reply that is streaming, until it is whole and joins `messages`. */
  readonly text: string;
  /** `text` as safe HTML: whole blocks, the last block, and plain text that belongs at its end. */
  readonly html: {
    readonly settled: readonly string[];
    readonly open: string;
    readonly rest: string;
  };
  readonly reasoning: string;
  /** Above 0 while a failed request to the model is being made again. */
  readonly retry: number;
  /** The seconds that come before that attempt. */
  readonly retry_in: number;
  /** The calls that have not finished, and their live output by id. */
  readonly calls: readonly ToolMessage[];
  readonly output: Readonly<Record<string, string>>;
  readonly todos: readonly {
    readonly text: string;
    readonly status: "pending" | "in_progress" | "completed";
  }[];
  readonly pending: readonly Pending[];
  /** What else a workflow waits for: its timers, signals and unknown outcomes. */
  readonly waits: readonly Omit<Pending, "can_approve">[];
  /** Calls that may have had their effect, if this user may `resolve` them. */
  readonly unknown: readonly Pending[];
  /** `cost` is in USD, or `null` if a price is unknown or the user may not inspect. */
  readonly usage: {
    readonly input_tokens: number;
    readonly output_tokens: number;
    readonly cost: number | null;
  };
  readonly error: string | null;
  readonly resumable: boolean;
  readonly connection: "none" | "connecting" | "live" | "reconnecting" | "refused";
}

export interface Options {
  /** Where the app is mounted. By default, the folder of the page. */
  url?: string | URL;
  session?: string | null;
  headers?: Record<string, string> | (() => Record<string, string> | Promise<Record<string, string>>);
  /** Called when the server answers 401. */
  onSignedOut?: () => void;
  credentials?: RequestCredentials;
  /** How many messages are loaded at once. By default 100; 0 is all. */
  last?: number;
  /** Runs each `ProxyTool` that has no callback. What one throws is told to the model. */
  tools?: Record<string, (args: any, request: Pending) => unknown>;
}

export interface SendOptions {
  attachments?: readonly Blob[];
  /** A message whose id the server has seen is not run again. */
  id?: string;
}

export interface Step {
  /** `null` for a request that was stopped or failed, or that its `source` made. */
  step: number | null;
  /** A sub-agent, or a plugin's purpose. */
  source: string;
  turn: number;
  at: number;
  duration: number;
  model: string;
  finish_reason: string;
  input_tokens: number;
  cache_read_tokens: number;
  output_tokens: number;
  cost: number | null;
  calls: { name: string; outcome: ToolMessage["status"]; at: number; duration: number }[];
}

export interface SessionRow {
  id: string;
  /** The start of its first message. `marks` has any title that the user gave. */
  title: string;
  updated_at: number;
  waiting: boolean;
  /** Pass it as `after`, for the next page. */
  cursor: string;
  /** What a `query` found in it. */
  passage: string;
}

export interface Mark {
  title?: string;
  pinned?: boolean;
  /** When those were given. */
  at?: number;
  /** For a version: the first session of its chat, the one that it left, and at which turn. */
  chat?: string;
  of?: string;
  turn?: number;
}

/** Its functions need no `this`. It is connected while it has a subscriber. */
export interface Chat {
  subscribe(listener: () => void): () => void;
  getSnapshot(): Snapshot;
  getServerSnapshot(): Snapshot;

  /** Queues a message for the next turn, and gives its id once it is durable. */
  run(text: string, options?: SendOptions): Promise<string>;
  /** Like `run`, but a running turn takes the message at its next step. */
  steer(text: string, options?: SendOptions): Promise<string>;
  /** Sends to any session, or to a new one, and gives its id. It does not move there. */
  send(session: string | null, text: string, options?: SendOptions & { steer?: boolean }): Promise<string>;
  /** Runs a message's turn again in a new session, with any `text` for its own, and gives its id. */
  revise(message: string, text?: string): Promise<string>;
  abort(): Promise<void>;
  /** Cancels one message, such as a scheduled one. */
  cancel(message: string): Promise<void>;
  /** Stops the turn, and moves to a new session. */
  reset(): Promise<void>;
  approve(request: Asked, changedArguments?: Json): Promise<void>;
  reject(request: Asked, reason?: string): Promise<void>;
  /** Gives a workflow's changed step the logged result, and does not run it. */
  keep(request: Asked): Promise<void>;
  answer(request: Asked, result: unknown): Promise<void>;
  /** Says what came of a call in `unknown`: its result, or `null` if it had no effect. */
  resolve(call: Asked, result: string | null): Promise<void>;
  resume(): Promise<void>;
  /** Runs one of the app's actions, or a slash command. */
  act<Result = unknown>(name: string, input?: unknown): Promise<Result>;
  /** Moves to a copy of the first `turns` turns, or of all. */
  fork(turns?: number): Promise<void>;
  /** Moves to another session, or to a new one, and leaves this one running. */
  open(session: string | null): void;
  loadEarlier(): Promise<void>;

  about(): Promise<{
    title: string;
    description: string;
    suggestions: string[];
    user: string;
    commands: Record<string, string>;
    can_inspect: boolean;
    max_body: number;
  }>;
  sessions(which?: { limit?: number; after?: string; query?: string }): Promise<SessionRow[]>;
  /** The user's titles, pins and versions, by session. */
  marks(): Promise<Record<string, Mark>>;
  label(session: string, label: { title: string; pinned?: boolean }): Promise<void>;
  /** The requests that this user may decide, in anyone's session. */
  approvals(): Promise<Pending[]>;
  /** All that waits for this user, and so many closed entries. Latest first. */
  desk(history?: number): Promise<DeskEntry[]>;
  delete(session: string): Promise<void>;
  history(session: string): Promise<Message[]>;
  attachment(id: string, session?: string): Promise<Blob>;
  steps(): Promise<Step[]>;
  request(step: number): Promise<{ url: string; headers: Json; body: Json }>;
}

export function createChat(options?: Options): Chat;

export class ChatError extends Error {
  /** The HTTP status, or 0 if the server was not reached. */
  readonly status: number;
  /** Trying again will not help. */
  readonly final: boolean;
}
