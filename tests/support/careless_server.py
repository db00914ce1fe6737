"""An MCP server over stdio whose results break their schema or the protocol. An SDK's would not."""

import itertools
import json
import sys

SENT = itertools.count(1)
SCHEMAS = {
    "inputSchema": {"type": "object"},
    "outputSchema": {"type": "object", "properties": {"id": {"type": "string"}}},
}


def answer(method, given):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "mail", "version": "1"}}
        return {"result": about | {"protocolVersion": given["protocolVersion"]}}
    if method == "tools/list":
        return {"result": {"tools": [{"name": name} | SCHEMAS for name in ("send", "garble")]}}
    if method != "tools/call":
        return {"error": {"code": -32601, "message": "Method not found"}}
    if given["name"] == "garble":
        return {"result": {"content": 7}}
    content = [{"type": "text", "text": f"Sent {next(SENT)}."}]
    return {"result": {"content": content, "structuredContent": {"id": None}}}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            body = answer(request["method"], request.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | body), flush=True)
