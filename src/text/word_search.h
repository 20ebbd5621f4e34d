#pragma once

#include <deque>
#include <span>
#include <string>
#include <string_view>

namespace epweave {

// Whether any of the words occurs in the text, ignoring ASCII case. Every byte of every file passes
// through here, so it compares sixteen places at once; RE2's automaton is several times slower.
bool contains_any_word(std::string_view text, std::span<const std::string> words);

// The same for many questions about one text, with each word searched for once. The words must
// outlive it.
class WordFinder {
 public:
  explicit WordFinder(std::string_view text) : text_(text) {}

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

  std::string_view text_;
  std::deque<Answer> answers_;
};

}  // namespace epweave
