// Stand-ins for the functions that llama.cpp's chat code calls in the rest of llama.cpp, which this
// library does not contain.

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string_view>

#include "common.h"
#include "log.h"
#include "sampling.h"

namespace {

std::string formatted(const char* format, va_list values) {
    va_list again;
    va_copy(again, values);
    std::string text(std::max(vsnprintf(nullptr, 0, format, values), 0), '\0');
    vsnprintf(text.data(), text.size() + 1, format, again);
    va_end(again);
    return text;
}

[[noreturn]] void no_model() { throw std::logic_error("the chat library has no model"); }

}  // namespace

std::string string_format(const char* format, ...) {
    va_list values;
    va_start(values, format);
    std::string text = formatted(format, values);
    va_end(values);
    return text;
}

std::vector<std::string> string_split(const std::string& text, const std::string& separator) {
    std::vector<std::string> pieces;
    for (std::string_view rest = text;;
         rest.remove_prefix(pieces.back().size() + separator.size())) {
        const size_t length = separator.empty() ? rest.npos : rest.find(separator);
        pieces.emplace_back(rest.substr(0, length));
        if (length == rest.npos) return pieces;
    }
}

std::string string_join(const std::vector<std::string>& pieces, const std::string& separator) {
    std::string text;
    for (const std::string& piece : pieces) {
        if (&piece != pieces.data()) text += separator;
        text += piece;
    }
    return text;
}

void string_replace_all(std::string& text, const std::string& old, const std::string& with) {
    text = string_join(string_split(text, old), with);
}

std::string string_repeat(const std::string& text, size_t times) {
    std::string repeated;
    while (times--) repeated += text;
    return repeated;
}

std::string regex_escape(const std::string& text) {
    std::string escaped;
    for (const char letter : text) {
        if (std::string_view("\\^$.|?*+()[]{}").find(letter) != text.npos) escaped += '\\';
        escaped += letter;
    }
    return escaped;
}

// The sandbox reads the cause of the crash from this line.
void ggml_abort(const char* file, int line, const char* format, ...) {
    va_list values;
    va_start(values, format);
    fprintf(stderr, "%s:%d: %s\n", file, line, formatted(format, values).c_str());
    va_end(values);
    fflush(stderr);
    std::_Exit(EXIT_FAILURE);
}

// Nothing is logged.
int common_log_get_verbosity_thold() { return -1; }
common_log* common_log_main() { return nullptr; }
void common_log_add(common_log*, ggml_log_level, const char*, ...) {}

// These are reached only with a model, or for a template that is not Jinja. The shim gives neither.
// clang-format off
int32_t llama_chat_apply_template(const char*, const llama_chat_message*, size_t, bool, char*, int32_t) { no_model(); }
const char* llama_model_chat_template(const llama_model*, const char*) { no_model(); }
const llama_vocab* llama_model_get_vocab(const llama_model*) { no_model(); }
int32_t llama_model_meta_arr_n(const llama_model*, const char*) { no_model(); }
const char* llama_model_meta_arr_str(const llama_model*, const char*, int32_t) { no_model(); }
llama_token llama_vocab_bos(const llama_vocab*) { no_model(); }
llama_token llama_vocab_eos(const llama_vocab*) { no_model(); }
bool llama_vocab_get_add_bos(const llama_vocab*) { no_model(); }
bool llama_vocab_get_add_eos(const llama_vocab*) { no_model(); }
llama_token_attr llama_vocab_get_attr(const llama_vocab*, llama_token) { no_model(); }
const char* llama_vocab_get_text(const llama_vocab*, llama_token) { no_model(); }
int32_t llama_vocab_n_tokens(const llama_vocab*) { no_model(); }
std::string common_token_to_piece(const llama_vocab*, llama_token, bool) { no_model(); }
llama_tokens common_tokenize(const llama_vocab*, const std::string&, bool, bool) { no_model(); }
void common_sampling_add_preserved_tokens(common_params_sampling&, const llama_vocab*, const std::vector<std::string>&) { no_model(); }
void common_sampling_add_grammar_triggers(common_params_sampling&, const llama_vocab*, std::vector<common_grammar_trigger>) { no_model(); }
// clang-format on
