// Byte-pair encoding, with the tables that etx made of the model's tokenizer.json.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace etx {

class Tokenizer {
 public:
  explicit Tokenizer(const std::string& path);
  ~Tokenizer();

  // Appends the tokens of a text in UTF-8. A control token that it spells out stays text.
  void encode(const std::string& text, std::vector<std::int64_t>& tokens) const;
  // Nothing for a control token. One character may be spread over several tokens.
  std::string text_of(std::int64_t token) const;

 private:
  struct Tables;
  std::unique_ptr<Tables> tables_;
};

}  // namespace etx
