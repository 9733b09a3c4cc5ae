"""What a chat template leaves out of a conversation.

Templates escape, trim and rearrange text, so looking for it proves nothing. Instead each part of the conversation gets
a numbered mark, and the marks that do not come out name what was dropped.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from swarm.data.chat_template import MARK, ChatTemplate
from swarm.data.messages import ASSISTANT, REASONING, Message

_TAG = re.compile(r"(<[^<>\s]{1,30}>|\[/?[A-Z_]{1,30}\])")  # templates cut messages at tags such as </think>
_END_OF_REASONING = re.compile(r"</think\w*>|\[/THINK\]|<channel\|>")
_NUMBERED = re.compile(MARK + r"(\d+)Z")
_TOOL_CALLS, _REPLY = "tool calls", "a reply's text"
_MARKED_FIELDS = {"role", "content", "name", "tool_calls", "tool_call_id", "weight", *REASONING}
_CONTENTS = {ASSISTANT: _REPLY, "user": "a user's text", "system": "the system message", "tool": "a tool's result"}


class Omissions(NamedTuple):
    parts: list[str]  # in words
    is_fatal: bool  # a reply that is learnt has lost its tool calls or all its text, so it would teach silence


class _Marks:
    def __init__(self) -> None:
        self.parts: list[tuple[str, int]] = []  # for each mark: what it is in, and the index of that message

    def new(self, what: str, index: int) -> str:
        self.parts.append((what, index))
        return f"{MARK}{len(self.parts) - 1}Z"

    def in_text(self, text: str, what: str, index: int) -> str:
        """At the end of each stretch between tags."""
        pieces = _TAG.split(text)
        closings = [place for place in range(1, len(pieces), 2) if _END_OF_REASONING.fullmatch(pieces[place])]
        for place in range(0, len(pieces), 2):
            if words := pieces[place].rstrip():
                is_reasoning = what == _REPLY and closings and place < closings[-1]
                pieces[place] = (
                    words + self.new("reasoning" if is_reasoning else what, index) + pieces[place][len(words) :]
                )
        return "".join(pieces)

    def in_message(self, message: Message, index: int) -> Message:
        what = _CONTENTS.get(message["role"], "a message of another role")
        marked = message | {"content": self.in_text(message["content"], what, index)}
        if reasoning := message.get(REASONING[0]):
            marked |= dict.fromkeys(REASONING, self.in_text(reasoning, "reasoning", index))
        if message["role"] in ("user", ASSISTANT) and isinstance(message.get("name"), str) and message["name"]:
            marked["name"] = message["name"] + self.new("a speaker's name", index)
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._in_call(call, index) for call in calls]
        return marked

    def in_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        if isinstance(tool.get("function"), dict):
            return tool | {"function": self.in_tool(tool["function"])}
        return tool | {"name": f"{tool['name']}{self.new('the list of tools', -1)}"} if "name" in tool else tool

    def _in_call(self, call: dict[str, Any], index: int) -> dict[str, Any]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        arguments = arguments and arguments | {"mark": self.new(_TOOL_CALLS, index)}
        return call | {"function": {"name": name + self.new(_TOOL_CALLS, index), "arguments": arguments}}


def find_omissions(template: ChatTemplate, messages: list[Message], variables: Mapping[str, Any]) -> Omissions:
    marks = _Marks()
    marked = [marks.in_message(message, index) for index, message in enumerate(messages)]
    if "tools" in variables:
        variables = {**variables, "tools": [marks.in_tool(tool) for tool in variables["tools"]]}
    written = [int(number) for number in _NUMBERED.findall(template.render(marked, variables))]
    dropped = [marks.parts[number] for number in sorted({*range(len(marks.parts))} - {*written})]
    parts = [what for what, _ in dropped]

    # Gemma 4 writes the text that goes with a tool call after the call's result, where it is in no reply.
    latest_result = -1
    for what, index in (marks.parts[number] for number in dict.fromkeys(written) if number < len(marks.parts)):
        if what == _CONTENTS["tool"]:
            latest_result = max(latest_result, index)
        elif what == _REPLY and index < latest_result:
            parts.append("the text beside a tool call")

    fields = {key for message in messages for key, value in message.items() if value and key not in _MARKED_FIELDS}
    if unread := sorted(name for name in fields | {*variables} - {"tools"} if not template.mentions(name)):
        parts.append(f"{', '.join(map(repr, unread)):.200}")

    kept = {marks.parts[number][1] for number in written if number < len(marks.parts)}
    is_fatal = any(
        messages[index]["role"] == ASSISTANT
        and messages[index].get("weight") != 0
        and (what == _TOOL_CALLS or index not in kept)
        for what, index in dropped
        if index >= 0
    )
    return Omissions(list(dict.fromkeys(parts)), is_fatal)
