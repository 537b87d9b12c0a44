"""Small chat templates with the habits of real ones, and a preset that has them."""

from ..checkpoint.hugging_face import tokenizer_presets as presets

_CALLS = "{% for c in m.tool_calls or [] %}call {{ c.function | tojson }}{% endfor %}"
_ASK = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
_TOOLS = "{% if tools %}<|start|>tools {{ tools | tojson }}<|end|>{% endif %}"
_SAID = "{{ (m.content or '') | trim }}" + _CALLS


def _each(body):
    return _TOOLS + "{% for m in messages %}" + body + "{% endfor %}" + _ASK


TEMPLATES = {
    "plain": _each("<|start|>{{ m.role + '\n' }}" + _SAID + "<|turn|>{{ '\n' }}"),
    # Its marks take in the line break after the end token.
    "marked": _each(
        "<|start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}{% generation %}"
        + _SAID
        + "<|turn|>{{ '\n' }}{% endgeneration %}{% else %}{{ m.content }}<|turn|>{% endif %}"
    ),
    # Like Qwen3's, it keeps the thoughts of the last turn alone.
    "rewriting": _each(
        "<|start|>{{ m.role + '\n' }}{% set parts = (m.content or '').split('</think>') %}"
        "{% if loop.last and m.role == 'assistant' %}"
        "<think>{{ parts[0].replace('<think>', '') if parts[1:] }}</think>{% endif %}"
        "{{ parts[-1] | trim }}" + _CALLS + "<|turn|>"
    ),
    "endless": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}",
    "endless, marked": (
        "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}{% generation %} "
        "{{ m.content }}.{% endgeneration %}{% else %} {{ m.content }}{% endif %} {% endfor %}"
    ),
}


def with_template(folder, name="plain"):
    files = presets.tokenizer_files("plain")
    files["tokenizer_config.json"] |= {"chat_template": TEMPLATES[name]}
    files["tokenizer_config.json"] |= {"tokenizer_class": "PreTrainedTokenizerFast"}
    presets.write(folder, files)
    return folder
