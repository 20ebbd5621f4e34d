#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace epweave {

// Checks that neighbouring tokens of one logical line can follow each other. This finds most
// broken Python in the parts of a file that are never parsed, and never rejects valid Python.
// Each call throws SourceError on a mistake.
class TokenOrder {
 public:
  void word(std::string_view text, std::size_t offset);
  void number(std::string_view text, std::size_t offset);
  void string(std::size_t offset);
  void symbol(std::string_view text, std::size_t offset, std::size_t bracket_depth);
  void end_line(std::size_t offset, bool at_end_of_file);

  // Whether a `*` here would multiply rather than unpack.
  [[nodiscard]] bool after_operand() const {
    return last_ >= Last::kOperand && last_ <= Last::kDefinedName;
  }
  // Whether a `[` here opens the type parameters of a class or function.
  [[nodiscard]] bool after_defined_name() const { return last_ == Last::kDefinedName; }
  [[nodiscard]] bool after_import() const { return last_ == Last::kImport; }

 private:
  enum class Last : std::uint8_t {
    kStart,
    kOperand,  // From here through kDefinedName, an operand has just ended.
    kString,
    kSoftKeyword,
    kDefinedName,
    kDefiner,
    kImport,
    kOperator,
    kComma,
    kOther,
  };

  void operand(std::size_t offset, Last kind);

  Last last_ = Last::kStart;
  bool needs_colon_ = false;
};

}  // namespace epweave
