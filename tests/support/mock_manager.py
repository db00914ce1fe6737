"""Stands in for `systemctl` and `launchctl`, as a script: it runs the command in their file.

Its arguments are the name of the program and that program's own. It notes each call in `calls`.
"""

import codecs
import os
import plistlib
import re
import subprocess
import sys
from pathlib import Path


def command_in_unit(path):
    """As systemd.service(5) has it: quotes and escapes first, then specifiers and variables."""
    [line] = re.findall("^ExecStart=(.*)", path.read_text("ascii"), re.MULTILINE)
    words = [os.fsdecode(codecs.escape_decode(word)[0]) for word in re.findall('"(.*?)"', line)]
    return [re.sub(r"([%$])(.?)", lambda m: m[1] if m[1] == m[2] else "?", word) for word in words]


def main(program, *words):
    home = Path.home()
    with open(home / "calls", "a", encoding="utf-8") as calls:
        print(program, *words, file=calls)
    if (home / "unavailable").exists():
        sys.exit("Failed to connect to bus")
    if words[0] == "bootout":
        (home / "draining").touch()
    elif words[0] == "bootstrap" and (home / "draining").exists():
        (home / "draining").unlink()
        sys.exit("Bootstrap failed: 5: Input/output error")
    if words[:3] == ("--user", "enable", "--now"):
        command = command_in_unit(home / ".config/systemd/user" / words[3])
    elif words[0] == "bootstrap":
        command = plistlib.loads(Path(words[2]).read_bytes())["ProgramArguments"]
    else:
        return
    nowhere = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    subprocess.Popen(command, env={"HOME": str(home)}, cwd=home, start_new_session=True, **nowhere)


if __name__ == "__main__":
    main(*sys.argv[1:])
