// Replays logits through a bundle's choice.h, and prints the tokens that it chooses. cases.h is written by the test.
#include <iostream>

#include "choice.h"

struct Case {
  etx::Settings settings;
  etx::Tokens prompt;
  std::size_t steps;
};

#include "cases.h"

int main() {
  for (const auto& [settings, prompt, steps] : cases()) {
    std::vector<std::vector<float>> rows(steps, std::vector<float>(texts.size()));
    for (auto& row : rows) std::cin.read(reinterpret_cast<char*>(row.data()), row.size() * sizeof(float));
    const std::size_t last = prompt.size() + settings.most_new_tokens(prompt.size(), 0);
    etx::Tokens tokens = prompt;
    while (tokens.size() < last) {
      tokens.push_back(settings.choose(rows.at(tokens.size() - prompt.size()), tokens, prompt.size(), last));
      std::cout << tokens.back() << " ";
      if (settings.is_end(tokens.back())) break;
      if (settings.has_stop_string(tokens, [](std::int64_t token) { return texts.at(token); })) break;
    }
    std::cout << "\n";
  }
}
