// Delegation for opencode, written by `finetune opencode --install`. It forwards events to the policy in Python.
import { spawn } from "node:child_process"
import { once } from "node:events"
import { relative, resolve, sep } from "node:path"
import { text as readText } from "node:stream/consumers"

const PYTHON = "python3"
const EDIT_TOOLS = ["edit", "write", "patch"]
const TIMEOUT_MILLISECONDS = 30_000
const DELEGATE_INPUT = {
  type: "object",
  properties: {
    task: { type: "string", description: "The change, in full: the worker sees nothing else" },
    files: { type: "array", items: { type: "string" }, minItems: 1, description: "The files to change or create" },
  },
  required: ["task", "files"],
}

async function callPython(event, directory, signal) {
  // On SIGINT, Python rolls back the worker's edits. -P keeps the project's own modules out of the import path.
  const child = spawn(PYTHON, ["-P", "-m", "finetune", "opencode"], { cwd: directory, signal, killSignal: "SIGINT" })
  child.stdin.on("error", () => {}) // an early exit is reported by its status
  child.stdin.end(JSON.stringify(event))
  const [[status], stdout, stderr] = await Promise.all([
    once(child, "close"),
    readText(child.stdout),
    readText(child.stderr),
  ])
  if (status !== 0) throw new Error(stderr)
  return JSON.parse(stdout)
}

async function setup(context) {
  const { directory } = context.location
  const sessions = new Map()

  async function handleEvent(sessionID, session, event, signal = AbortSignal.timeout(TIMEOUT_MILLISECONDS)) {
    try {
      session.isSubagent ??= Boolean((await context.session.get({ sessionID })).parentID)
      if (session.isSubagent) return ""
      const response = await callPython({ ...event, tally: session.state }, directory, signal)
      session.state = response.tally
      return response.text
    } catch (error) {
      console.warn(`delegation: ${error}`) // the policy fails open
      if (event.type === "delegate") session.state = undefined // otherwise its files would stay blocked
      return ""
    }
  }

  // A session's events are serialized, because each updates its state.
  function sendEvent(sessionID, event, signal) {
    if (!sessions.has(sessionID)) sessions.set(sessionID, { queue: Promise.resolve() })
    const session = sessions.get(sessionID)
    session.queue = session.queue.then(() => handleEvent(sessionID, session, event, signal))
    return session.queue
  }

  async function delegateTask({ task, files }, { sessionID, agent, messageID, id, signal }) {
    // opencode matches `edit` rules against slash-separated paths relative to the session's directory.
    const resources = files.map((file) => relative(directory, resolve(directory, file)).replaceAll(sep, "/"))
    const source = { type: "tool", messageID, id }
    await context.permission.assert({ action: "edit", resources, sessionID, agent, source })
    const result = await sendEvent(sessionID, { type: "delegate", task, files }, signal)
    return { content: result || "Delegation is not available. Make the change yourself." }
  }

  await context.session.hook("prompt", async ({ sessionID, prompt }) => {
    const instruction = await sendEvent(sessionID, { type: "turn", text: prompt.text })
    sessions.get(sessionID).instruction = instruction
  })
  await context.session.hook("context", ({ sessionID, system }) => {
    const instruction = sessions.get(sessionID)?.instruction
    if (instruction) system.push({ type: "text", text: instruction })
  })
  await context.tool.hook("execute.before", async ({ tool, sessionID, input }) => {
    if (!EDIT_TOOLS.includes(tool)) return
    const reason = await sendEvent(sessionID, { type: "edit", args: input })
    if (reason) throw new Error(reason)
  })
  await context.tool.transform((tools) =>
    tools.add({
      name: "delegate",
      description: "Have a cheaper model make a mechanical change to files. Its result is built and tested.",
      input: DELEGATE_INPUT,
      options: { codemode: false, permission: "edit" },
      execute: delegateTask,
    }),
  )
}

/** @type {import("@opencode/plugin").Plugin.Plugin} */
export default { id: "decision-tokens.delegation", setup }
