#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string_view>

namespace epweave {

enum class WordKind : std::uint8_t {
  kName,
  kKnownName,  // Stands where a name can, but the grammar tells it from other names.
  kSoftKeyword,
  kKeyword,
  kBlockKeyword,
  kDefiner,
  kImport,
};

// Every name of every file is looked up, so this is a perfect hash.
class Keywords {
 public:
  consteval Keywords() {
    add(WordKind::kKnownName, {"None", "True", "False", "__future__"});
    add(WordKind::kSoftKeyword, {"match", "case", "type"});
    add(WordKind::kKeyword,
        {"and", "as", "assert", "await", "break", "continue", "del", "from", "global", "in", "is",
         "lambda", "nonlocal", "not", "or", "pass", "raise", "return", "yield"});
    add(WordKind::kBlockKeyword,
        {"async", "elif", "else", "except", "finally", "for", "if", "try", "while", "with"});
    add(WordKind::kDefiner, {"def", "class"});
    add(WordKind::kImport, {"import"});
  }

  // `word` is not empty.
  [[nodiscard]] constexpr WordKind kind_of(std::string_view word) const {
    const Entry& entry = entries_[slot_of(word)];
    return entry.word == word ? entry.kind : WordKind::kName;
  }

 private:
  struct Entry {
    std::string_view word;
    WordKind kind = WordKind::kName;
  };

  static constexpr std::uint8_t slot_of(std::string_view word) {
    return static_cast<std::uint8_t>(word.front() + (4 * word.back()) + (19 * word.size()));
  }

  consteval void add(WordKind kind, std::initializer_list<std::string_view> words) {
    for (const std::string_view word : words) {
      if (!entries_[slot_of(word)].word.empty()) throw std::logic_error("two words share a slot");
      entries_[slot_of(word)] = {word, kind};
    }
  }

  std::array<Entry, 256> entries_{};
};

inline constexpr Keywords kKeywords;

}  // namespace epweave
