// Prints the tokens of each further argument on a line, by the tables in the first.
#include <cstdio>
#include <fstream>
#include <iterator>

#include "program.h"
#include "tokenizer.h"

std::vector<char> etx::read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

int main(int argc, char** argv) {
  const etx::Tokenizer tokenizer(argv[1]);
  for (int index = 2; index < argc; ++index) {
    std::vector<std::int64_t> tokens;
    tokenizer.encode(argv[index], tokens);
    for (const long token : tokens) std::printf("%ld ", token);
    std::printf("\n");
  }
}
