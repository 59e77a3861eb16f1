"""Fields that change a reply in other servers or dialects, and what stands for each here.

A row applies only where a body does not declare the field itself. Of several rows with one
name, the first whose advice the body can take applies.
"""

from typing import NamedTuple


class Foreign(NamedTuple):
    """Describes a field that another server has, and what to send here in its place.

    Attributes:
        names: Its names elsewhere, between spaces.
        instead: Our fields for the same thing. The first that the body declares is advised.
        neutral: The values that change nothing, beside null and empty ones.
        how: What to put in that field, if it takes another kind of value.
        about_reasoning: It changes nothing for a model that does not reason.
    """

    names: str
    instead: str = ""
    neutral: tuple[object, ...] = ()
    how: str = ""
    about_reasoning: bool = False


_OFF, _ONE, _OFF_OR_NEGATIVE = (0,), (1,), (0, -1)
_SYSTEM = "system system_prompt system_message system_instruction instructions preamble"

# These change the prompt, so they matter where tokens are only counted, too.
PROMPT_FIELDS: tuple[Foreign, ...] = (
    Foreign(_SYSTEM, "system instructions"),
    Foreign(_SYSTEM, "messages", how='as a first message with the role "system"'),
    Foreign(_SYSTEM, "prompt"),
    Foreign("chat_history history input_ids", "input messages prompt"),
    Foreign("input_prefix input_suffix input_extra suffix", "input_suffix suffix"),
    Foreign("chat_template template chat_template_name instruction_template documents"),
    Foreign("image_data images image audio_data multimodal_data prompt_embeds"),
    Foreign("tools functions tool_definitions", "tools"),
    Foreign("mcp_servers"),
    Foreign("chat_template_kwargs chat_template_args template_vars", "chat_template_kwargs"),
    Foreign("think enable_thinking", "chat_template_kwargs.enable_thinking", about_reasoning=True),
    Foreign(
        "reasoning_effort reasoning thinking",
        "reasoning_effort reasoning.effort thinking",
        about_reasoning=True,
    ),
    Foreign("add_generation_prompt", neutral=(True,)),
    Foreign("continue_final_message", neutral=_OFF),
    Foreign("add_bos_token add_special", "add_special_tokens", (True,)),
    Foreign("truncation_side", neutral=("left",)),
    Foreign("prefill assistant_prefill response_prefix", "continue_final_message"),
    Foreign("raw", neutral=_OFF, how="use /v1/completions for text without a template"),
    Foreign("raw", "prompt", (True, False)),
)

TOKENIZER_FIELDS = (
    Foreign("text", "content"),
    Foreign("return_token_strs", "with_pieces", _OFF),
)

REPLY_FIELDS = (
    Foreign(
        "max_output_tokens max_new_tokens num_predict max_tokens_to_sample max_length max_gen_len "
        "max_generated_tokens max_response_tokens max_tokens_to_generate max_output_len max_len",
        "max_output_tokens max_tokens",
        (-1,),
    ),
    Foreign("min_new_tokens min_length min_response_tokens", "min_tokens", _OFF),
    Foreign("truncate max_input_tokens", "truncate_prompt_tokens", _OFF),
    Foreign(
        "stop_sequences stop_sequence stop_strings stopping_strings stop_words stop_str stop_regex "
        "end_sequences antiprompt",
        "stop_sequences stop",
    ),
    Foreign("eos_token_id end_id stop_tokens stop_ids", "stop_token_ids"),
    Foreign("ban_eos_token", "ignore_eos", _OFF),
    Foreign("no_stop_trim", "include_stop_str_in_output", _OFF),
    Foreign("temp", "temperature"),
    Foreign("do_sample", "temperature", (True,), "with 0 for greedy decoding"),
    Foreign("temperature_last", "samplers", _OFF),
    Foreign("sampler_order sampler_priority sampler_seq", "samplers"),
    Foreign("random_seed sampler_seed sampling_seed", "seed", (-1,)),
    Foreign("rep_pen rep_penalty", "repetition_penalty", _ONE),
    Foreign(
        "penalty_last_n rep_pen_range repetition_penalty_range repetition_context_size "
        "repeat_penalty_range presence_context_size frequency_context_size",
        "repeat_last_n",
        _OFF,
    ),
    Foreign("n n_cmpl num_return_sequences candidate_count num_generations", "n", _ONE),
    Foreign("best_of", neutral=_ONE),
    Foreign(
        "bad_words_ids suppress_tokens begin_suppress_tokens custom_token_bans sequence_bias "
        "logit_biases embedding_bias",
        "logit_bias",
    ),
    Foreign("banned_strings banned_tokens", "bad_words"),
    Foreign("logprobs top_logprobs n_probs return_logprob", "top_logprobs logprobs", _OFF),
    Foreign("echo return_full_text", "echo", _OFF),
    Foreign("prompt_logprobs logprob_token_ids"),
    Foreign("return_tokens return_token_ids", "return_tokens", _OFF),
    Foreign("return_tokens_as_token_ids post_sampling_probs", neutral=_OFF),
    Foreign("typ_p typical", "typical_p", _ONE),
    Foreign("nsigma", "top_n_sigma", _OFF_OR_NEGATIVE),
    Foreign("mirostat_mode", "mirostat", _OFF),
    Foreign("streaming", "stream", _OFF),
    Foreign("include_usage", "stream_options.include_usage", _OFF),
    Foreign(
        "format text output_format output_config schema response_schema response_mime_type",
        "text.format output_config.format response_format",
    ),
    Foreign("json_mode", "text.format response_format", _OFF),
    Foreign("json guided_json_schema", "guided_json", (True, False)),
    Foreign("regex", "guided_regex"),
    Foreign("choice choices", "guided_choice"),
    Foreign("ebnf gbnf grammar_string", "grammar"),
    Foreign("guided_decoding", "structured_outputs"),
    Foreign("guided_whitespace_pattern structural_tag grammar_triggers"),
    Foreign("tool_choice function_call", "tool_choice", ("none", "auto")),
    Foreign("parallel_tool_calls", "tool_choice.disable_parallel_tool_use", (True,)),
    Foreign(
        "thinking_token_budget thinking_budget thinking_budget_tokens reasoning_budget "
        "reasoning_budget_tokens max_thinking_tokens",
        "thinking_token_budget thinking.budget_tokens",
        (-1,),
        about_reasoning=True,
    ),
    Foreign("include_reasoning separate_reasoning", neutral=(True,), about_reasoning=True),
    Foreign("reasoning_format", neutral=("auto", "deepseek", "parsed"), about_reasoning=True),
    Foreign("modalities", neutral=(["text"],)),
    Foreign("audio web_search_options previous_response_id previous_input_messages"),
    Foreign(
        "lora lora_id lora_name lora_path lora_request lora_adapters adapter adapters adapter_id",
        "model",
        how="with the name of an adapter that the server was started with",
    ),
    Foreign("logits_processors logits_processor custom_logit_processor negative_prompt"),
    Foreign("repetition_detection exponential_decay_length_penalty dola_layers force_words_ids"),
    Foreign("forced_bos_token_id forced_eos_token_id top_p_min top_p_decay"),
    Foreign(
        "num_beams beam_width tfs_z tfs guidance_scale cfg_scale encoder_repetition_penalty",
        neutral=_ONE,
    ),
    Foreign(
        "use_beam_search no_repeat_ngram_size top_a top_h epsilon_cutoff eta_cutoff penalty_alpha "
        "dynatemp_range dynamic_temperature "
        "smoothing_factor token_healing grammar_lazy watermark watermarking n_indent "
        "encoder_no_repeat_ngram_size",
        neutral=_OFF,
    ),
    Foreign("t_max_predict_ms max_time", neutral=_OFF_OR_NEGATIVE),
    Foreign("adaptive_target", neutral=(-1,)),
    Foreign("min_keep", neutral=(0, 1)),
)

# Inside objects, a row applies only where the object declares what it advises.
NESTED_FIELDS = (
    Foreign(
        "parameters input_schema schema json_schema args arguments params properties",
        "parameters input_schema arguments json function.parameters schema",
    ),
    Foreign("pattern guided_regex", "regex"),
    Foreign("ebnf gbnf lark guided_grammar", "grammar"),
    Foreign("enum options guided_choice", "choice"),
    Foreign("guided_json", "json"),
    Foreign("regex grammar", "json_schema", how="or structured_outputs at the top level"),
    Foreign("response_format json_schema schema type", "format", ("text",)),
    Foreign("budget max_tokens thinking_budget", "budget_tokens effort"),
    Foreign("reasoning_effort level enabled", "effort", (True,)),
    Foreign("parallel_tool_calls", "disable_parallel_tool_use", (True,)),
    Foreign("tool_calls images", "content"),
)

# Other servers, and some libraries, keep their sampling settings in one of these objects.
CONTAINERS = (
    "options",
    "parameters",
    "params",
    "sampling_params",
    "generation_config",
    "generationConfig",
    "extra_body",
    "model_kwargs",
    "nvext",
)
