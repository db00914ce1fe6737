// Prints what llama.cpp's own driver guesses after each beginning of a text, a line for each.
//
// It takes llama-server's flags. Its input is the length of the first beginning, and then the text.

#include <iostream>
#include <iterator>

#include "arg.h"
#include "common.h"
#include "speculative.h"

int main(int argc, char** argv) {
    common_params params;
    if (!common_params_parse(argc, argv, params, LLAMA_EXAMPLE_SPECULATIVE)) return 1;
    int first;
    std::cin >> first;
    const llama_tokens text(std::istream_iterator<llama_token>{std::cin}, {});

    llama_backend_init();
    const auto target = common_init_from_params(params);
    common_params head_params = common_base_params_to_speculative(params);
    const auto head =
        common_speculative_init_from_params(head_params, target->model(), target->context());
    params.speculative.draft.ctx_tgt = target->context();
    params.speculative.draft.ctx_dft = head->context();
    const common_speculative_ptr driver(common_speculative_init(params.speculative, 1));

    llama_tokens read;
    for (int newest = first - 1; newest < int(text.size()); newest++) {
        common_batch batch(target->context());
        for (int at = read.size(); at < newest; at++) batch.add(text[at], at, 0, true);
        if (llama_process(target->context(), LLAMA_PROCESS_TYPE_DECODE, batch.get())) return 2;
        if (!common_speculative_process(driver.get(), batch)) return 3;
        read.assign(text.begin(), text.begin() + newest);
        if (newest == first - 1) {
            common_speculative_begin(driver.get(), 0, read);
        } else {
            common_speculative_accept(driver.get(), 0, 0);
        }

        llama_tokens guesses;
        auto& request = common_speculative_get_draft_params(driver.get(), 0);
        request.drafting = true;
        request.pos0 = newest;
        request.id_last = text[newest];
        request.prompt = &read;
        request.result = &guesses;
        common_speculative_draft(driver.get());
        for (llama_token guess : guesses) std::cout << guess << ' ';
        std::cout << std::endl;
        llama_memory_seq_rm(llama_get_memory(head->context()), 0, newest, -1);
    }
}
