#include "syntax/normal_form.h"

#include <algorithm>

#include "syntax/nodes.h"
#include "text/lines.h"
#include "text/strings.h"

namespace epweave {
namespace {

bool is_space(char byte) { return byte == ' ' || (byte >= '\t' && byte <= '\r'); }

// For text that is only ever compared: hidden type parameters and the suffixes of f-string fields.
std::string without(std::string_view text, std::string_view dropped) {
  std::string kept;
  for (const char byte : text) {
    if (!is_space(byte) && dropped.find(byte) == std::string_view::npos) kept += byte;
  }
  return kept;
}

std::string normal_number(std::string_view text) {
  std::string number;
  for (const char byte : text) {
    if (byte == '.' && number.empty()) number += '0';
    if (number.ends_with('.') && (byte < '0' || byte > '9')) number += '0';
    if (byte != '+') number += to_lower(byte);
  }
  return number.ends_with('.') ? number + '0' : number;
}

bool is_tuple(const Node& node) {
  if (node.is("tuple_pattern")) return node.shape != "($)";
  return node.is({"tuple", "expression_list", "pattern_list"}) ||
         (node.is("expression_statement") && node.shape != "$");
}

bool is_redundant_grouping(const Node& node) {
  return node.is({"parenthesized_expression", "type"}) ||
         (node.is("tuple_pattern") && node.shape == "($)");
}

class Normaliser {
 public:
  explicit Normaliser(const SourceIndex& index) : index_(index) {}

  std::string run(const Node& node) && {
    write(node);
    return std::move(out_);
  }

 private:
  void write(const Node& node) {
    if (is_redundant_grouping(node)) {
      write_starred(*node.children.front());
    } else if (node.is({"string", "concatenated_string"})) {
      write_string(node);
    } else if (node.is({"integer", "float"})) {
      out_ += concat(normal_number(node.text), ' ');
    } else if (node.is("identifier")) {
      out_ += node.text;
      out_ += ' ';
    } else {
      write_compound(node);
    }
  }

  // A star belongs to the largest node that starts after it.
  void write_starred(const Node& node) {
    if (node.span.begin != node.parent->span.begin && index_.is_starred(node)) out_ += '*';
    write(node);
  }

  void write_compound(const Node& node) {
    const bool tuple = is_tuple(node);
    out_ += tuple ? "tuple" : node.type;
    out_ += '(';
    if (tuple && !node.children.empty() && node.children.front()->span.begin == node.span.begin &&
        index_.is_starred(node)) {
      if (out_.ends_with("*tuple(")) out_.erase(out_.size() - 7, 1);
      out_ += '*';
    }
    auto child = node.children.begin();
    for (const char token : node.shape) {
      if (token == '$') {
        write_starred(**child++);
      } else if (std::string_view("(),;").find(token) == std::string_view::npos) {
        out_ += token;
      }
    }
    if (node.is("subscript") && node.shape == "$[$,]") out_ += ',';
    if (node.is("function_definition")) out_ += normal_type_parameters(index_, node);
    out_ += ')';
  }

  void write_string(const Node& node) {
    // Formatters re-indent and trim a string that stands as a statement.
    const bool docstring = with_parentheses(node).parent->is("expression_statement");
    std::string kind;
    out_ += '"';
    for (const Node* part :
         node.is("string") ? std::pmr::vector<const Node*>{&node} : node.children) {
      std::string prefix = without(part->children.front()->text, "\"'");
      std::ranges::transform(prefix, prefix.begin(), to_lower);
      const bool formatted = prefix.find_first_of("ft") != std::string::npos;
      const bool raw = prefix.find('r') != std::string::npos;
      kind = without(prefix, "fru");
      std::size_t at = part->children.front()->span.end;
      for (const Node* piece : part->children) {
        if (!piece->is({"interpolation", "string_end"})) continue;
        write_literal(Span{at, piece->span.begin}.of(index_.source()), raw, formatted, docstring);
        if (piece->is("interpolation")) write_field(*piece);
        at = piece->span.end;
      }
    }
    out_ += concat('"', kind, ' ');
  }

  void write_field(const Node& field) {
    const Node& expression = field.get("expression");
    out_ += '\1';
    write(expression);
    out_ += without(Span{expression.span.end, field.span.end}.of(index_.source()), "\"'");
  }

  void write_literal(std::string_view text, bool raw, bool formatted, bool docstring) {
    for (std::size_t i = 0; i < text.size(); ++i) {
      const char byte = text[i];
      const char next = i + 1 < text.size() ? text[i + 1] : '\0';
      if (docstring && is_space(byte)) continue;
      if (byte == '\\' && !raw) {
        i = write_escape(text, i);
      } else if (byte == '\r') {
        if (next != '\n') out_ += '\n';
      } else {
        if (byte == '\\') out_ += byte;
        out_ += byte;
        if (formatted && (byte == '{' || byte == '}') && next == byte) ++i;
      }
    }
  }

  // Returns the offset of the escape's last byte.
  std::size_t write_escape(std::string_view text, std::size_t at) {
    const std::string_view rest = text.substr(at + 1);
    if (rest.starts_with('\n') || rest.starts_with('\r')) return next_line(text, at) - 1;
    if (rest.starts_with('"') || rest.starts_with('\'')) return at;
    std::size_t digits = 0;
    if (rest.starts_with('x')) digits = 2;
    if (rest.starts_with('u')) digits = 4;
    if (rest.starts_with('U')) digits = 8;
    if (rest.starts_with("N{")) digits = std::min(rest.find('}'), rest.size());
    out_ += concat('\\', rest.substr(0, 1));
    const std::string_view escape = rest.substr(0, digits + 1);
    for (std::size_t i = 1; i < escape.size(); ++i) out_ += to_lower(escape[i]);
    return at + escape.size();
  }

  const SourceIndex& index_;
  std::string out_;
};

}  // namespace

std::string normal_form(const SourceIndex& index, const Node& node) {
  return Normaliser(index).run(node);
}

std::string normal_type_parameters(const SourceIndex& index, const Node& function) {
  const Span between{function.get("name").span.end, function.get("parameters").span.begin};
  return without(between.of(index.source()), ",\"'");
}

std::string normal_comment(std::string_view piece) { return without(piece, ""); }

}  // namespace epweave
