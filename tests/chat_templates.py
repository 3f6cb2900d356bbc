"""Small templates that behave as the real families' do. None has generation markers."""

SPECIAL_TOKENS = [
    *("<s>", "<|im_start|>", "<|im_end|>", "</s>", "<|header|>", "<|/header|>", "<|eot|>"),
    *("<start_of_turn>", "<end_of_turn>", "[INST]", "[/INST]", "<|end|>"),
]

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# Writes its own BOS, trims each turn, and prints the date.
LLAMA3 = (
    "{{ bos_token + '<|header|>system<|/header|>\\n\\nToday: ' + strftime_now('%d %b %Y') + '<|eot|>' }}"
    "{% for m in messages %}{{ '<|header|>' + m.role + '<|/header|>\\n\\n' + m.content | trim + '<|eot|>' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|header|>assistant<|/header|>\\n\\n' }}{% endif %}"
)

# No generation prompt, and the system prompt moves to the last user turn.
MISTRAL = (
    "{{ bos_token }}{% set users = messages | selectattr('role', 'eq', 'user') | list %}{% for m in messages %}"
    "{% if m.role == 'user' %}[INST]{% if m is sameas users[-1] and messages[0].role == 'system' %}"
    "{{ messages[0].content + '\\n\\n' }}{% endif %}{{ m.content }}[/INST]"
    "{% elif m.role == 'assistant' %}{{ m.content + '</s>' }}{% endif %}{% endfor %}"
)

# Renames the assistant and refuses a system prompt.
GEMMA = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('No system role here') }}{% endif %}"
    "{{ '<start_of_turn>' + ('model' if m.role == 'assistant' else 'user') + '\\n' + m.content | trim }}"
    "{{ '<end_of_turn>\\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
)

# A second terminator after the whole conversation.
PHI3 = (
    "{% for m in messages %}{{ '<|header|>' + m.role + '\\n' + m.content + '<|end|>\\n' }}{% endfor %}"
    "{{ '<|header|>assistant\\n' if add_generation_prompt else '</s>' }}"
)

_THINKING_TURNS = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% if m.role == 'assistant' %}"
    "{% set parts = m.content.split('</think>') %}"
    "{% set thought = m.reasoning_content or (parts[0].split('<think>')[-1] if parts[1:] else '') %}"
    "{% if loop.last %}{{ '<think>\\n' + thought.strip() + '\\n</think>\\n\\n' }}{% endif %}"
    "{{ parts[-1].lstrip() }}{% else %}{{ m.content }}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
)

# Only the last turn keeps its reasoning, and it gets an empty block if it has none.
QWEN3 = _THINKING_TURNS + (
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
    "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)

# The generation prompt opens the block itself.
ALWAYS_THINKS = _THINKING_TURNS + "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}{% endif %}"

# Strips the reasoning from every answer, even the last, although serving opens a think block.
DEEPSEEK_R1 = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}{{ '[INST]' + m.content }}{% else %}"
    "{{ '[/INST]' + m.content.split('</think>')[-1] + '</s>' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '[/INST]<think>\\n' }}{% endif %}"
)

# The next turn's header is the only end of an answer, and a turn with no reasoning has just the closing tag.
GLM = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ '[INST]' + m.content }}{% else %}"
    "{{ '[/INST]' + ('' if '</think>' in m.content else '</think>') + m.content }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '[/INST]' + ('</think>' if enable_thinking is false else '<think>') }}{% endif %}"
)

# Calls follow the text in tags, and replies are a user's turn. Arguments are encoded whatever they are.
CHATML_TOOLS = (
    "{% if tools %}{{ '<|im_start|>system\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}{% for m in messages %}"
    "{{ '<|im_start|>' + ('user\\nResult: ' if m.role == 'tool' else m.role + '\\n') + m.content }}"
    "{% for c in m.tool_calls or [] %}{{ '<call>' + c.function.name + c.function.arguments | tojson + '</call>' }}"
    "{% endfor %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# A call has an end mark of its own and hides the turn's text. A reply quotes its call, and a tool needs parameters.
LLAMA3_TOOLS = (
    "{{ bos_token }}{% for t in tools or [] %}{{ t.function.name + t.function.parameters.properties | tojson }}"
    "{% endfor %}{% for m in messages %}{{ '<|header|>' + m.role }}"
    "{% if m.role == 'tool' %}{{ ' ' + loop.previtem.tool_calls[0].function.name }}{% endif %}<|/header|>"
    "{% if 'tool_calls' in m %}{% set f = m.tool_calls[0].function %}{{ f.name + f.arguments | tojson }}<|end|>"
    "{% else %}{{ m.content | trim }}<|eot|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|header|>assistant<|/header|>{% endif %}"
)

# No header, ids of nine characters, arguments as text, and a system prompt only while the user has the last word.
MISTRAL_TOOLS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}{{ tools | tojson if tools and loop.first }}[INST]"
    "{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}"
    "{% if m.tool_call_id != loop.previtem.tool_calls[0].id %}{{ raise_exception('No such call') }}{% endif %}"
    "{{ '(' + m.content + ')' }}{% elif m.role == 'assistant' %}{{ m.content }}{% for c in m.tool_calls or [] %}"
    "{% if c.id | length != 9 %}{{ raise_exception('Bad id') }}{% endif %}"
    "{{ '#call ' + c.function.name + c.function.arguments }}{% endfor %}</s>{% endif %}{% endfor %}"
)

# As QWEN3, with calls before the end of the turn.
QWEN3_TOOLS = "{{ tools | tojson if tools }}" + QWEN3.replace(
    "{{ parts[-1].lstrip() }}",
    "{{ parts[-1].lstrip() }}{% for c in m.tool_calls or [] %}{{ '<call>' + c.function.name }}"
    "{{ c.function.arguments | tojson }}</call>{% endfor %}",
)

_CALLS = "{% for c in m.tool_calls or [] %}#{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"

# Each part of a turn has a header and an end of its own, and one more mark ends the turn.
PARTS = (
    "{% for m in messages %}{% if m.role != 'assistant' %}[INST]{{ m.content }}<|end|>{% else %}"
    "{% if m.reasoning_content %}<|header|>~{{ m.reasoning_content }}<|end|>{% endif %}"
    "{% if m.content is string %}<|header|>{{ m.content }}<|end|>{% endif %}"
    "{% if m.tool_calls %}<|header|>" + _CALLS + "<|end|>{% endif %}<|eot|>{% endif %}{% endfor %}"
    "{{ '<|header|>' if add_generation_prompt }}"
)

# Reads `thinking`. Only the last turn shows it, or text beside a call, and ends with a mark that stops generation.
CHANNELS = (
    "{% for m in messages %}{% if m.role != 'assistant' %}[INST]{{ m.content }}<|end|>{% else %}"
    "{% set aside = m.thinking or (m.tool_calls and m.content) %}"
    "{% if aside and loop.last %}<|header|>aside:{{ aside }}<|end|>{% endif %}<|header|>"
    "{% if m.tool_calls %}" + _CALLS + "<|eot|>{% else %}final:{{ m.content + ('</s>' if loop.last else '<|end|>') }}"
    "{% endif %}{% endif %}{% endfor %}{{ '<|header|>' if add_generation_prompt }}"
)

# Thinking is off unless the opening says so, and then the prompt has an empty thought that no rendered turn has.
# Replies stand inside the assistant's turn, and only a call shows its reasoning.
THOUGHT_CHANNEL = (
    "{{ 'Think.' if enable_thinking }}{% for m in messages %}"
    "{% if m.role == 'user' %}<start_of_turn>user\n{{ m.content }}<end_of_turn>"
    "{% elif m.role == 'tool' %}{{ m.content }}[/INST]{% else %}"
    "{{ '<start_of_turn>model\\n' if loop.previtem.role == 'user' }}{% if m.tool_calls %}"
    "{% if m.reasoning_content %}<|header|>{{ m.reasoning_content }}<|/header|>{% endif %}" + _CALLS + "[INST]"
    "{% else %}{{ m.content }}<end_of_turn>{% endif %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role == 'user' %}"
    "{{ '<start_of_turn>model\\n' + ('' if enable_thinking else '<|header|><|/header|>') }}{% endif %}"
)

# No turn has an end: the next role's mark follows it.
NEXT_ROLE = (
    "{% for m in messages %}{{ {'user': '[INST]', 'assistant': '[/INST]', 'tool': '<|header|>'}[m.role] + m.content }}"
    "{% if m.tool_calls %}" + _CALLS + "<|end|>{% endif %}{% endfor %}{{ '[/INST]' if add_generation_prompt }}"
)

# The last turn ends with EOS, whatever it holds.
LAST_ENDS_WITH_EOS = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + ':' + m.content }}" + _CALLS + "{{ '</s>' if loop.last "
    "and m.role == 'assistant' else '<|im_end|>' }}{% endfor %}{{ '<|im_start|>assistant:' if add_generation_prompt }}"
)

# Shows calls only if the content is null. A turn after a reply has no header, nor the first call's empty think block.
NULL_CONTENT = (
    "{% for m in messages %}{% if m.role != 'assistant' %}[INST]{{ m.content }}[/INST]{% else %}"
    "{% if loop.previtem.role == 'user' %}<|header|>{{ '<think></think>' if m.tool_calls }}{% endif %}"
    "{% if m.content is none %}" + _CALLS + "{% else %}{{ m.content }}{% endif %}</s>{% endif %}{% endfor %}"
    "{{ '<|header|>' if add_generation_prompt and messages[-1].role == 'user' }}"
)
