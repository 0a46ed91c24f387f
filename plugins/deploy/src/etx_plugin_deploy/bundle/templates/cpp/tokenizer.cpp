#include "tokenizer.h"

#include <codecvt>
#include <locale>
#include <regex>
#include <stdexcept>
#include <unordered_map>

#include "program.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"  // C++17 has no other way to decode UTF-8.

namespace etx {
namespace {

using Token = std::uint32_t;
using Utf8 = std::wstring_convert<std::codecvt_utf8<wchar_t>>;

constexpr Token kNoToken = 0xFFFFFFFF;
// The regular expressions recurse for each character of a match.
constexpr std::size_t kLongestText = 10000;

// A number is 4 bytes, little-endian, and the items of a list follow their count.
class Reader {
 public:
  explicit Reader(const std::string& path) : content_(read_file(path)) {}

  std::string bytes(std::size_t count) {
    if (count > content_.size() - place_) throw std::runtime_error("The tokenizer's file is cut short");
    place_ += count;
    return {content_.data() + place_ - count, count};
  }

  std::uint32_t number() {
    std::uint32_t value;
    std::memcpy(&value, bytes(sizeof value).data(), sizeof value);
    return value;
  }

 private:
  std::vector<char> content_;
  std::size_t place_ = 0;
};

std::uint64_t pair_of(Token left, Token right) { return std::uint64_t(left) << 32 | right; }

}  // namespace

struct Tokenizer::Tables {
  struct Merge {
    std::uint32_t rank;
    Token result;
  };

  std::vector<std::string> texts;
  Token of_byte[256];
  std::unordered_map<wchar_t, Token> of_character;
  std::unordered_map<std::uint64_t, Merge> merges;
  // Tokens that are matched before anything else, and words that are a token without being merged.
  std::vector<Token> added;
  std::unordered_map<std::string, Token> of_word;
  std::vector<std::wregex> splits;

  void split(const std::wstring& text, std::size_t step, std::vector<std::int64_t>& tokens) const {
    if (text.empty()) return;
    if (step == splits.size()) return merge(text, tokens);
    const std::wsregex_token_iterator end;
    for (std::wsregex_token_iterator piece(text.begin(), text.end(), splits[step], {-1, 0}); piece != end; ++piece) {
      split(*piece, step + 1, tokens);
    }
  }

  void merge(const std::wstring& word, std::vector<std::int64_t>& tokens) const {
    if (const auto whole = of_word.find(Utf8().to_bytes(word)); whole != of_word.end()) {
      return tokens.push_back(whole->second);
    }
    std::vector<Token> parts;
    for (const wchar_t character : word) {
      if (const auto found = of_character.find(character); found != of_character.end()) {
        parts.push_back(found->second);
        continue;
      }
      for (const unsigned char byte : Utf8().to_bytes(character)) {
        if (of_byte[byte] != kNoToken) parts.push_back(of_byte[byte]);
      }
    }
    while (true) {
      const Merge* best = nullptr;
      std::size_t place = 0;
      for (std::size_t index = 0; index + 1 < parts.size(); ++index) {
        const auto found = merges.find(pair_of(parts[index], parts[index + 1]));
        if (found != merges.end() && (!best || found->second.rank < best->rank)) best = &found->second, place = index;
      }
      if (!best) break;
      parts[place] = best->result;
      parts.erase(parts.begin() + place + 1);
    }
    tokens.insert(tokens.end(), parts.begin(), parts.end());
  }
};

Tokenizer::Tokenizer(const std::string& path) : tables_(new Tables) {
  Reader file(path);
  for (auto left = file.number(); left; --left) tables_->texts.push_back(file.bytes(file.number()));
  for (Token& token : tables_->of_byte) token = file.number();
  for (auto left = file.number(); left; --left) {
    const wchar_t character = file.number();
    tables_->of_character[character] = file.number();
  }
  for (std::uint32_t rank = 0, count = file.number(); rank < count; ++rank) {
    const Token left = file.number(), right = file.number();
    tables_->merges[pair_of(left, right)] = {rank, file.number()};
  }
  for (auto left = file.number(); left; --left) tables_->added.push_back(file.number());
  for (auto left = file.number(); left; --left) {
    std::wstring pattern;
    for (auto length = file.number(); length; --length) pattern += wchar_t(file.number());
    tables_->splits.emplace_back(pattern);
  }
  const Token words = file.number() ? tables_->texts.size() : 0;
  for (Token token = 0; token < words; ++token) tables_->of_word.emplace(tables_->texts[token], token);
}

Tokenizer::~Tokenizer() = default;

void Tokenizer::encode(const std::string& text, std::vector<std::int64_t>& tokens) const {
  std::size_t start = 0;
  const auto encode_up_to = [&](std::size_t end) {
    const std::string bytes = text.substr(start, end - start);
    Utf8 utf8("", L"?");
    const std::wstring characters = utf8.from_bytes(bytes);
    if (utf8.converted() != bytes.size()) throw std::runtime_error("The text is not valid UTF-8");
    for (std::size_t place = 0; place < characters.size();) {
      // A longer text is cut before a space, where tokens end anyway.
      std::size_t next = place + kLongestText;
      if (next < characters.size()) next = std::max(characters.rfind(L' ', next) + 1, place + kLongestText / 2) - 1;
      tables_->split(characters.substr(place, next - place), 0, tokens);
      place = next;
    }
  };
  for (std::size_t place = 0; place < text.size(); ++place) {
    Token longest = kNoToken;
    for (const Token token : tables_->added) {
      const std::string& spelled = tables_->texts.at(token);
      if (spelled.size() > text_of(longest).size() && !text.compare(place, spelled.size(), spelled)) longest = token;
    }
    if (longest == kNoToken) continue;
    encode_up_to(place);
    tokens.push_back(longest);
    start = place + text_of(longest).size();
    place = start - 1;
  }
  encode_up_to(text.size());
}

std::string Tokenizer::text_of(std::int64_t token) const {
  return std::size_t(token) < tables_->texts.size() ? tables_->texts[token] : "";
}

}  // namespace etx
