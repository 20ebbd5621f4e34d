#include "syntax/lexer.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "contract/error.h"
#include "syntax/bounds.h"
#include "syntax/encoding.h"
#include "syntax/indentation.h"
#include "syntax/token_order.h"
#include "text/lanes.h"
#include "text/lines.h"
#include "text/strings.h"

namespace epweave {
namespace {

bool is_quote(char byte) { return byte == '"' || byte == '\''; }
bool is_line_end(char byte) { return byte == '\n' || byte == '\r'; }

class ByteSet {
 public:
  template <typename Test>
  constexpr explicit ByteSet(Test has) {
    for (std::size_t i = 0; i < members_.size(); ++i) members_.at(i) = has(static_cast<char>(i));
  }
  constexpr bool operator[](char byte) const { return members_[static_cast<unsigned char>(byte)]; }

 private:
  std::array<bool, 256> members_{};
};

constexpr bool is_among(char byte, std::string_view bytes) {
  return bytes.find(byte) != std::string_view::npos;
}

constexpr ByteSet kNameStarts([](char byte) { return is_word_byte(byte) && !is_digit(byte); });
constexpr ByteSet kLoneSymbols([](char byte) { return is_among(byte, "()[]{},;~"); });
constexpr ByteSet kDoubledSymbols([](char byte) { return is_among(byte, "*/<>"); });
constexpr ByteSet kOperators([](char byte) { return is_among(byte, "+-*/%&|^<>=@:"); });

constexpr auto kEndsWord = [](Lanes bytes) {
  return ((bytes | kCaseBit) - 'a' > 'z' - 'a') & (bytes - '0' > 9) & (bytes != '_');
};
constexpr auto kEndsGap = [](Lanes bytes) { return bytes != ' '; };
constexpr auto kEndsLine = [](Lanes bytes) {
  return (bytes == '\n') | (bytes == '\r') | (bytes == 0);
};
constexpr auto kEndsPlainText = [](Lanes bytes) {
  return kEndsLine(bytes) | (bytes == '"') | (bytes == '\'') | (bytes == '\\') | (bytes == '{') |
         (bytes == '}');
};

struct Quote {
  std::size_t begin = 0;
  std::string_view closing;
  bool raw = false;
  bool formatted = false;
};

std::optional<Quote> quote_with_prefix(std::string_view prefix) {
  if (prefix.size() > 2) return std::nullopt;
  std::string lower;
  for (const char letter : prefix) lower += to_lower(letter);
  if (!is_one_of(lower, {"r", "b", "u", "f", "t", "rb", "br", "rf", "fr", "rt", "tr"})) {
    return std::nullopt;
  }
  Quote quote;
  quote.raw = lower.find('r') != std::string::npos;
  quote.formatted = lower.find_first_of("ft") != std::string::npos;
  return quote;
}

// Reads the masked copy and masks it further behind the cursor. The NULs that pad it meanwhile end
// every scan, since the source holds no other.
class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), at_(line_begin(source, 0)) {
    out_.masked.reserve(source.size() + kLanes);
    out_.masked = source;
    mask_non_ascii(source, out_.masked);
    out_.masked.append(kLanes, '\0');
    bytes_ = out_.masked.data();
    out_.lines.reserve(source.size() / 64);
    blank(0, at_);
  }

  LexedSource run() && {
    while (peek() != '\0') logical_line();
    indentation_.finish(at_);
    out_.masked.resize(source_.size());
    return std::move(out_);
  }

 private:
  [[nodiscard]] char peek(std::size_t ahead = 0) const { return bytes_[at_ + ahead]; }
  [[nodiscard]] std::string_view text(std::size_t begin) const {
    return {bytes_ + begin, at_ - begin};
  }
  [[nodiscard]] bool looking_at(std::string_view wanted) const {
    return std::string_view(out_.masked).substr(at_).starts_with(wanted);
  }
  void fill(std::size_t begin, std::size_t end, char byte) {
    std::fill(bytes_ + begin, bytes_ + end, byte);
  }
  void blank(std::size_t begin, std::size_t end) { fill(begin, end, ' '); }
  void skip_until(const auto& stops) { at_ = scan_until(bytes_, at_, stops); }
  void skip_to(std::size_t end, char mask) {
    fill(at_, end, mask);
    at_ = end;
  }

  template <typename Part>
  void list(std::vector<Part>& parts, const Part& part, std::string_view what) const {
    if (parts.size() == limits::kListedParts) {
      throw SourceError(codes::kLimit, at_,
                        concat("the file has more than ", limits::kListedParts, ' ', what));
    }
    parts.push_back(part);
  }

  void logical_line() {
    const std::size_t begin = at_;
    reject_conflict_marker();
    const Indent indent = indentation();
    if (peek() == '\\') {
      throw SourceError(codes::kIndentation, at_, "a statement starts with a backslash");
    }
    const std::size_t first = at_;
    code_end_ = first;
    while (peek() != '\0' && !(is_line_end(peek()) && brackets_.empty())) token();
    if (!brackets_.empty()) {
      throw SourceError(codes::kTruncated, brackets_.back(),
                        concat("this '", source_[brackets_.back()], "' is never closed"));
    }
    const bool has_code = code_end_ > first;
    if (has_code) order_.end_line(code_end_, peek() == '\0');
    if (peek() != '\0') {
      if (peek() == '\r' && peek(1) == '\n') bytes_[at_++] = ' ';
      bytes_[at_++] = '\n';
    }
    if (!has_code) return;
    const Span code{first, code_end_};
    list(out_.lines, {{begin, at_}, code, indentation_.add(indent, code.of(out_.masked))},
         "statements");
  }

  Indent indentation() {
    const std::size_t begin = at_;
    skip_until(kEndsGap);
    if (peek() != '\t' && peek() != '\f')
      return {.begin = begin, .end = at_, .columns = at_ - begin};
    const Indent indent = measure_indent(source_, begin);
    skip_to(indent.end, ' ');
    return indent;
  }

  void reject_conflict_marker() const {
    const char byte = peek();
    if ((byte == '<' || byte == '=' || byte == '>' || byte == '|') &&
        looking_at(std::string(7, byte))) {
      throw SourceError(codes::kConflictMarker, at_, "the file holds a merge conflict marker");
    }
  }

  // Nearly all tokens are of the first kinds, and are read without a call.
  [[gnu::always_inline]] void token() {
    const char byte = peek();
    if (kNameStarts[byte]) {
      word();
    } else if (byte == ',' || (byte == '.' && kNameStarts[peek(1)])) {
      order_.symbol({bytes_ + at_, 1}, at_, brackets_.size());
      ++at_;
    } else {
      rarer_token(byte);
      return;
    }
    code_end_ = at_;
    at_ += peek() == ' ' ? 1 : 0;
  }

  void rarer_token(char byte) {
    if (byte == ' ') {
      skip_until(kEndsGap);
    } else if (byte == '\t' || byte == '\f') {
      skip_to(at_ + 1, ' ');
    } else if (byte == '#') {
      list(out_.comments, {at_, scan_until(bytes_, at_, kEndsLine)}, "comments");
      skip_to(out_.comments.back().end, ' ');
    } else if (byte == '\\' || is_line_end(byte)) {
      continue_line();
    } else {
      if (is_digit(byte) || (byte == '.' && is_digit(peek(1)))) {
        number();
      } else if (is_quote(byte)) {
        string(Quote{}, at_);
      } else {
        symbol();
      }
      code_end_ = at_;
      at_ += peek() == ' ' ? 1 : 0;
    }
  }

  void continue_line() {
    if (peek() == '\\' && peek(1) != '\0' && !is_line_end(peek(1))) {
      throw SourceError(codes::kSyntax, at_, "text follows a line-continuation backslash");
    }
    const bool backslash = peek() == '\\';
    skip_to(next_line(source_, at_), ' ');
    if (backslash && peek() == '\0') {
      throw SourceError(codes::kTruncated, at_, "the file ends after a backslash");
    }
    reject_conflict_marker();
  }

  void number() {
    const std::size_t begin = at_;
    while (is_word_byte(peek()) || peek() == '.') ++at_;
    order_.number(text(begin), begin);
  }

  [[gnu::always_inline]] void word() {
    const std::size_t begin = at_;
    skip_until(kEndsWord);
    if (!is_quote(peek()) || !prefixed_string(begin)) order_.word(text(begin), begin);
  }

  bool prefixed_string(std::size_t begin) {
    const auto quote = quote_with_prefix(text(begin));
    if (!quote) return false;
    for (std::size_t i = begin; i < at_; ++i) {
      if (to_lower(out_.masked[i]) == 't') out_.masked[i] = 'f';
    }
    string(*quote, begin);
    return true;
  }

  [[nodiscard]] std::size_t symbol_length() const {
    const char byte = peek();
    if (kLoneSymbols[byte]) return 1;
    if (byte == '.') return peek(1) == '.' && peek(2) == '.' ? 3 : 1;
    if (byte == '-' && peek(1) == '>') return 2;

    const bool doubles = kDoubledSymbols[byte];
    const std::size_t length = doubles && peek(1) == byte ? 2 : 1;
    if (peek(length) == '=') return length + 1;
    if (kOperators[byte]) return length;
    throw SourceError(codes::kSyntax, at_, "this character has no meaning in Python");
  }

  void symbol() {
    const std::size_t begin = at_;
    const char byte = peek();
    at_ += symbol_length();
    // The grammar rejects `1, *[b]` and reads `*self.f(x)` as a call on `*self`.
    const bool unpacks = byte == '*' && at_ == begin + 1 && !order_.after_operand() &&
                         !order_.after_import() && !type_parameters_;
    if (byte == '[' && order_.after_defined_name()) type_parameters_ = begin;
    order_.symbol(text(begin), begin, brackets_.size());
    if (byte == '(' || byte == '[' || byte == '{') {
      open_bracket(begin);
    } else if (byte == ')' || byte == ']' || byte == '}') {
      close_bracket(begin);
    } else if (unpacks && !next_token_is_comma()) {
      hide({begin, at_});
    }
  }

  [[nodiscard]] bool next_token_is_comma() const {
    std::size_t next = source_.find_first_not_of(" \t\f\r\n\\", at_);
    while (next != std::string_view::npos && source_[next] == '#') {
      next = source_.find_first_not_of(" \t\f\r\n\\", line_end(source_, next));
    }
    return next == std::string_view::npos || source_[next] == ',';
  }

  void hide(Span span) {
    list(out_.hidden_code, span, "unpacking stars and type parameters");
    blank(span.begin, span.end);
  }

  void open_bracket(std::size_t offset) {
    if (brackets_.size() == limits::kBracketLevels) {
      throw SourceError(codes::kLimit, offset,
                        concat("brackets nest more than ", limits::kBracketLevels, " deep"));
    }
    brackets_.push_back(offset);
  }

  void close_bracket(std::size_t offset) {
    const char closing = source_[offset];
    const char opening = closing == ')' ? '(' : static_cast<char>(closing - 2);
    if (brackets_.empty() || source_[brackets_.back()] != opening) {
      throw SourceError(codes::kSyntax, offset, concat("this '", closing, "' closes nothing"));
    }
    if (type_parameters_ == brackets_.back()) {
      hide({brackets_.back(), at_});
      type_parameters_.reset();
    }
    brackets_.pop_back();
  }

  void string(Quote quote, std::size_t begin) {
    order_.string(begin);
    const bool triple = peek(1) == peek() && peek(2) == peek();
    quote.begin = begin;
    quote.closing = source_.substr(at_, triple ? 3 : 1);
    at_ += quote.closing.size();
    ++string_depth_;
    literal_text(quote, /*in_format_spec=*/false);
    --string_depth_;
    at_ += quote.closing.size();
    if (string_depth_ == 0 && line_end(source_.substr(0, at_), begin) < at_) {
      list(out_.multiline_strings, {begin, at_}, "strings of several lines");
    }
  }

  [[noreturn]] void unterminated(const Quote& quote) const {
    throw SourceError(peek() == '\0' ? codes::kTruncated : codes::kSyntax, quote.begin,
                      "this string is never closed");
  }

  // Stops at the closing quote, or at the brace that ends a format spec.
  void literal_text(const Quote& quote, bool in_format_spec) {
    while (true) {
      const std::size_t plain = at_;
      skip_until(kEndsPlainText);
      fill(plain, at_, '_');
      const char byte = peek();
      if (byte == quote.closing.front() && looking_at(quote.closing)) {
        if (in_format_spec) unterminated(quote);
        return;
      }
      if (byte == '\0' || (is_line_end(byte) && quote.closing.size() == 1 && !in_format_spec)) {
        unterminated(quote);
      }
      if (byte == '\\') {
        skip_to(escape_end(quote), '_');
      } else if (!quote.formatted || (byte != '{' && byte != '}')) {
        out_.masked[at_++] = '_';
      } else if (!in_format_spec && peek(1) == byte) {
        skip_to(at_ + 2, '_');
      } else if (byte == '{') {
        replacement_field(quote);
      } else if (in_format_spec) {
        return;
      } else {
        throw SourceError(codes::kSyntax, at_, "a single '}' cannot stand in an f-string");
      }
    }
  }

  [[nodiscard]] std::size_t escape_end(const Quote& quote) const {
    const char escaped = peek(1);
    if (is_line_end(escaped)) return next_line(source_, at_);
    if (escaped == '\0' || (quote.formatted && (escaped == '{' || escaped == '}'))) return at_ + 1;
    if (quote.formatted && !quote.raw && looking_at("\\N{")) {
      const std::size_t end = out_.masked.find_first_of("}\"'\n", at_);
      if (end != std::string::npos && out_.masked[end] == '}') return end + 1;
    }
    return at_ + 2;
  }

  // The expression stays visible, so that analysis sees the names it reads.
  void replacement_field(const Quote& quote) {
    open_bracket(at_++);
    const std::size_t depth = brackets_.size();
    const TokenOrder outer = std::exchange(order_, {});
    order_.symbol("(", at_, depth);
    while (brackets_.size() > depth || !at_field_suffix()) {
      if (peek() == '\0') unterminated(quote);
      token();
    }
    // Keep only `:` and `}`; a suffix such as ` = !r` changes nothing that is read.
    while (peek() != ':' && peek() != '}') {
      if (peek() == '\0') unterminated(quote);
      skip_to(peek() == '#' ? line_end(source_, at_) : at_ + 1, ' ');
    }
    if (peek() == ':') {
      ++at_;
      literal_text(quote, /*in_format_spec=*/true);
    }
    close_bracket(at_++);
    order_ = outer;
  }

  [[nodiscard]] bool at_field_suffix() const {
    const char byte = peek();
    return byte == '}' || byte == ':' || ((byte == '!' || byte == '=') && peek(1) != '=');
  }

  std::string_view source_;
  std::size_t at_;
  LexedSource out_;
  char* bytes_ = nullptr;  // Of the masked copy.
  TokenOrder order_;
  IndentationChecker indentation_;
  std::vector<std::size_t> brackets_;
  std::optional<std::size_t> type_parameters_;
  std::size_t string_depth_ = 0;
  std::size_t code_end_ = 0;
};

}  // namespace

LexedSource lex(std::string_view source) {
  if (source.size() > limits::kFileBytes) {
    throw SourceError(codes::kLimit, 0,
                      concat("the file is larger than ",
                             limits::kFileBytes / limits::kKiB / limits::kKiB, " MiB"));
  }
  return Lexer(source).run();
}

}  // namespace epweave
