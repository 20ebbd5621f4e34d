#pragma once

#include <deque>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace epweave {

// Finds words in a text, ignoring ASCII case, and searches for each once. Every byte of every file
// passes through here, so it compares sixteen places at once; RE2's automaton is several times
// slower. The text and the words must outlive it.
class WordFinder {
 public:
  explicit WordFinder(std::string_view text);

  [[nodiscard]] std::string_view text() const { return text_; }
  bool finds_any(std::span<const std::string> words);
  // The lines that hold the word, joined. Only LF ends a line.
  std::string_view lines_with(std::string_view word);

 private:
  struct Answer {
    std::string_view word;
    std::size_t first = 0;
    std::string lines;
  };

  Answer& answer_for(std::string_view word);
  [[nodiscard]] std::size_t find(std::string_view word, std::size_t at) const;

  std::string_view text_;
  // The text with every case bit set, and room to read past its end.
  std::unique_ptr<char[]> folded_;
  std::deque<Answer> answers_;
};

}  // namespace epweave
