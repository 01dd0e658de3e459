// Calls the installed plugin's hooks as opencode 2 does. Run in the project directory.
import assert from "node:assert/strict"
import { readFileSync, rmSync, writeFileSync } from "node:fs"
import { pathToFileURL } from "node:url"

const directory = process.cwd()
const { default: plugin } = await import(pathToFileURL(".opencode/plugins/delegation.js"))
const hooks = {}
const tools = {}
const warnings = []
let deniedResource = "e"

console.warn = (message) => warnings.push(message)
const registerHook = async (name, callback) => (hooks[name] = callback)
await plugin.setup({
  location: { directory },
  session: { hook: registerHook, get: async ({ sessionID }) => (sessionID === "subagent" ? { parentID: "main" } : {}) },
  tool: { hook: registerHook, transform: async (callback) => callback({ add: (tool) => (tools[tool.name] = tool) }) },
  permission: {
    assert: async ({ action, resources }) => assert.ok(action === "edit" && !resources.includes(deniedResource), "denied"),
  },
})

const editFile = (sessionID, path, tool = "edit") =>
  hooks["execute.before"]({ tool, sessionID, input: { path, oldString: "x", newString: "y" } })
const delegateFile = (path) =>
  tools.delegate.execute({ task: "Fix", files: [path] }, { sessionID: "main", signal: new AbortController().signal })
for (const name of "abcdef") writeFileSync(name, "x")

await hooks.prompt({ sessionID: "main", prompt: { text: "Rename x" } })
const system = []
await hooks.context({ sessionID: "main", system })
assert.match(system[0].text, /`delegate` tool/)

await Promise.all([..."abcd"].map((name) => editFile("main", name)))
await assert.rejects(editFile("main", "e"), /Stopped/)
await assert.rejects(editFile("main", "e"), /Stopped/)
await editFile("main", "e", "read")
for (const name of "abcdef") await editFile("subagent", name)

for (const path of ["e", "./e", "a/../e", `${directory}/e`]) await assert.rejects(delegateFile(path), /denied/)
deniedResource = undefined
assert.match((await delegateFile("e")).content, /check passes/)
assert.equal(readFileSync("e", "utf8"), "right\n")
await editFile("main", "e")

assert.deepEqual(warnings, [])
rmSync("manifest.json")
await editFile("main", "f")
assert.match(warnings[0], /manifest.json/)
