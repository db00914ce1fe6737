// A C entry point to llama.cpp's chat templates and parsers. It takes and returns JSON.

#include <limits>
#include <unordered_map>

#include "../exported.h"
#include "chat.h"

namespace {

using json = common_json;

// A bounded cache of the objects that requests name by key. When one has been evicted, the caller
// is told and sends it again.
template <typename Value>
class Store {
    std::unordered_map<std::string, Value> values;

  public:
    Value& put(const json& key, Value value) {
        if (values.size() >= 32) values.clear();
        return values[key.get<std::string>()] = std::move(value);
    }

    const Value* find(const json& key) const {
        auto found = values.find(key.get<std::string>());
        return found == values.end() ? nullptr : &found->second;
    }
};

Store<common_chat_templates_ptr> templates;
Store<common_chat_parser_params> parsers;

json define(const json& request) {
    auto made = common_chat_templates_init(nullptr, request.at("source").get<std::string>(),
                                           request.at("bos").get<std::string>(),
                                           request.at("eos").get<std::string>());
    common_peg_tokens specials;
    for (const auto& each : request.at("specials")) {
        auto token = each.at("token").get<int>();
        auto text = each.at("text").get<std::string>();
        auto kind = each.at("control").get<bool>() ? LLAMA_TOKEN_ATTR_CONTROL
                                                   : LLAMA_TOKEN_ATTR_USER_DEFINED;
        specials.ids.emplace(text, token);
        specials.tokens.emplace(token, common_peg_token{text, kind});
    }
    common_chat_templates_set_specials(made.get(), std::move(specials));
    return common_chat_templates_get_caps(templates.put(request.at("key"), std::move(made)).get());
}

json apply(const json& request) {
    const auto* found = templates.find(request.at("template"));
    if (!found) return {{"missing", true}};
    common_chat_templates_inputs inputs;
    inputs.messages = common_chat_msgs_parse_oaicompat(request.at("messages"));
    inputs.tools = common_chat_tools_parse_oaicompat(request.at("tools"));
    // The grammar and the parser of calls are localspec's own.
    inputs.tool_choice = COMMON_CHAT_TOOL_CHOICE_NONE;
    inputs.add_generation_prompt = request.at("generate").get<bool>();
    inputs.enable_thinking = request.at("think").get<bool>();
    inputs.force_pure_content = request.at("bare").get<bool>();
    inputs.reasoning_format = COMMON_REASONING_FORMAT_DEEPSEEK;
    for (const auto& [name, value] : request.at("variables").items())
        inputs.chat_template_kwargs[name] = value.get<std::string>();
    auto made = common_chat_templates_apply(found->get(), inputs);
    if (!request.contains("key")) return {{"prompt", made.prompt.str()}};

    auto& parser = parsers.put(request.at("key"), {});
    parser.format = made.format;
    parser.parser = std::move(made.parser);
    return {{"lead", made.generation_prompt},
            {"preserved", made.preserved_tokens},
            {"stops", made.additional_stops},
            {"opening", made.thinking_start_tag},
            {"closings", made.thinking_end_tags}};
}

json parse(const json& request) {
    const auto* parser = parsers.find(request.at("parser"));
    if (!parser) return {{"missing", true}};
    common_chat_input input;
    for (const auto& run : request.at("runs")) {
        auto text = run.at(0).get<std::string>();
        if (auto special = run.at(1).get<int>(); special >= 0) {
            input.append(text, special);
        } else {  // A byte without a token would count as part of the token before it.
            input.text += text;
            input.tokens.resize(input.text.size(), std::numeric_limits<llama_token>::max());
        }
    }
    auto message = common_chat_parse(input, !request.at("whole").get<bool>(), *parser);
    return {{"reasoning", message.reasoning_content}, {"text", message.content}};
}

}  // namespace

// The returned string is valid until the next call.
EXPORTED const char* localspec_chat(const char* line) {
    static std::string answer;
    try {
        auto request = json::parse(line);
        auto operation = request.at("operation").get<std::string>();
        answer = (operation == "define"  ? define
                  : operation == "apply" ? apply
                                         : parse)(request)
                     .dump_safe();
    } catch (const std::exception& error) {
        answer = json{{"error", std::string(error.what())}}.dump_safe();
    }
    return answer.c_str();
}
