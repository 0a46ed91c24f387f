// Choose the likeliest token under a model's settings. Their names, meanings and order are those of transformers.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace etx {

using Tokens = std::vector<std::int64_t>;

struct Settings {
  std::vector<std::pair<Tokens, double>> sequence_bias;
  float encoder_repetition_penalty = 1, repetition_penalty = 1;
  std::size_t no_repeat_ngram_size = 0, encoder_no_repeat_ngram_size = 0;
  std::vector<Tokens> bad_words_ids;
  std::size_t min_length = 0, max_length = 0, max_new_tokens = 0;
  std::optional<std::size_t> min_new_tokens;
  std::optional<std::int64_t> forced_bos_token_id;
  bool remove_invalid_values = false;
  std::pair<std::int64_t, double> exponential_decay_length_penalty = {0, 1};
  Tokens ends, forced_eos_token_id, suppress_tokens, begin_suppress_tokens;
  std::vector<std::string> stop_strings;
  // The tokenizer gives no text for a control token, and a stop string may have one.
  std::map<std::int64_t, std::string> control_texts;

  bool is_end(std::int64_t token) const { return std::count(ends.begin(), ends.end(), token) > 0; }

  // The model's own limit after a prompt of that length, if it has one.
  std::size_t most_new_tokens(std::size_t prompt, std::size_t otherwise) const {
    return max_new_tokens ? max_new_tokens : max_length > prompt ? max_length - prompt : otherwise;
  }

  // The first `prompt` of `tokens` were given, and the text will have at most `last`.
  std::int64_t choose(std::vector<float> scores, const Tokens& tokens, std::size_t prompt, std::size_t last) const {
    const std::size_t length = tokens.size();
    const auto is_invalid = [](float score) { return !(score < INFINITY); };
    if (!remove_invalid_values && std::any_of(scores.begin(), scores.end(), is_invalid)) {
      throw std::runtime_error("The logits are not finite");
    }
    const auto ban = [&](const Tokens& banned) {
      for (const std::size_t token : banned) {
        if (token < scores.size()) scores[token] = -INFINITY;
      }
    };
    const auto force = [&](const Tokens& forced) {
      std::fill(scores.begin(), scores.end(), -INFINITY);
      for (const std::int64_t token : forced) scores.at(token) = 0;
    };
    // Whether the text ends with the tokens from `begin` to `end`.
    const auto ends_with = [&](Tokens::const_iterator begin, Tokens::const_iterator end) {
      return std::size_t(end - begin) <= length && std::equal(begin, end, tokens.end() - (end - begin));
    };
    const auto penalize = [&](std::size_t count, float penalty) {
      if (penalty == 1) return;
      for (const std::int64_t token : std::set<std::int64_t>(tokens.begin(), tokens.begin() + count)) {
        float& score = scores.at(token);
        score = score < 0 ? score * penalty : score / penalty;
      }
    };
    const auto ban_repeats = [&](std::size_t count, std::size_t size) {
      for (std::size_t start = 0; size && start + size <= count; ++start) {
        const auto begin = tokens.begin() + start, end = begin + (size - 1);
        if (ends_with(begin, end)) ban({*end});
      }
    };

    for (const auto& [sequence, bias] : sequence_bias) {
      if (!sequence.empty() && ends_with(sequence.begin(), sequence.end() - 1)) scores.at(sequence.back()) += bias;
    }
    penalize(prompt, 1 / encoder_repetition_penalty);
    penalize(length, repetition_penalty);
    ban_repeats(length, no_repeat_ngram_size);
    ban_repeats(prompt, encoder_no_repeat_ngram_size);
    for (const Tokens& word : bad_words_ids) {
      if (word.empty() || (word.size() == 1 && is_end(word[0]))) continue;
      if (ends_with(word.begin(), word.end() - 1)) ban({word.back()});
    }
    if (length < (min_new_tokens ? prompt + *min_new_tokens : min_length)) ban(ends);
    if (forced_bos_token_id && length == 1) force({*forced_bos_token_id});
    if (!forced_eos_token_id.empty() && length + 1 == last) force(forced_eos_token_id);
    if (remove_invalid_values) {
      using Limits = std::numeric_limits<float>;
      for (float& score : scores) score = std::isnan(score) ? 0 : std::clamp(score, Limits::lowest(), Limits::max());
    }
    const auto [start, factor] = exponential_decay_length_penalty;
    if (const std::int64_t past = std::int64_t(length - prompt) - start; past > 0 && factor != 1) {
      for (const std::int64_t token : ends) {
        float& score = scores.at(token);
        if (std::isfinite(score)) score += std::abs(score) * float(std::pow(factor, past) - 1);
      }
    }
    ban(suppress_tokens);
    if (length == prompt + (prompt == 1 && forced_bos_token_id)) ban(begin_suppress_tokens);

    const auto best = std::max_element(scores.begin(), scores.end());
    if (!(*best > -INFINITY)) throw std::runtime_error("No token is left to choose");
    return best - scores.begin();
  }

  // Whether a stop string ends in the last token. `text_of` is the tokenizer's.
  template <typename TextOf>
  bool has_stop_string(const Tokens& tokens, TextOf text_of) const {
    const auto spelled = [&](std::int64_t token) -> std::string {
      return control_texts.count(token) ? control_texts.at(token) : text_of(token);
    };
    for (const std::string& stop : stop_strings) {
      std::string before;
      for (std::size_t index = tokens.size() - 1; index > 0 && before.size() < stop.size(); --index) {
        before.insert(0, spelled(tokens[index - 1]));
      }
      const std::size_t from = before.size() < stop.size() ? 0 : before.size() - stop.size() + 1;
      if ((before + spelled(tokens.back())).find(stop, from) != std::string::npos) return true;
    }
    return false;
  }
};

// Guesses at most `most` tokens, from what followed the same words earlier in the text. Each wrong guess costs time, so
// a longer match gets more guesses.
inline Tokens guess(const Tokens& tokens, std::size_t most) {
  // Attention reads the cache in blocks of 32 slots. Within one, a token has the very sums that it would have alone.
  const std::size_t last = tokens.size() - 1;
  most = std::min(most, 31 - last % 32);
  std::size_t longest = 1, next = 0;
  for (std::size_t end = last; most && end-- > 0 && longest <= most;) {
    std::size_t length = 0;
    while (length <= std::min(end, most) && tokens[end - length] == tokens[last - length]) ++length;
    if (length > longest) longest = length, next = end + 1;
  }
  return {tokens.begin() + next, tokens.begin() + std::min(next + longest - 1, tokens.size())};
}

}  // namespace etx
