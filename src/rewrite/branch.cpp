#include "rewrite/branch.h"

#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <utility>

#include "rewrite/code_printer.h"
#include "rewrite/source_format.h"
#include "rewrite/wrapper.h"
#include "syntax/nodes.h"
#include "text/lines.h"
#include "text/strings.h"

namespace epweave {
namespace {

std::string tuple_text(const std::vector<std::string>& items) {
  return concat('(', join(items, ", "), items.size() == 1 ? ",)" : ")");
}

std::string value_or_tuple(const std::vector<std::string>& items) {
  return items.size() == 1 ? items.front() : tuple_text(items);
}

// Hands out names that the method does not use.
class Names {
 public:
  explicit Names(const Node& function) {
    walk(function, [&](const Node& node) {
      if (is_variable(node)) taken_.emplace(node.text);
      return true;
    });
  }

  std::string fresh(const std::string& wanted) {
    std::string name = wanted;
    for (int attempt = 1; !taken_.insert(name).second; ++attempt) {
      const bool unused = wanted.starts_with('_');
      name = concat(unused ? "_ep" : "ep_", wanted, attempt > 1 ? std::to_string(attempt) : "");
    }
    return name;
  }

 private:
  std::set<std::string> taken_;
};

// The generated spelling of what one arm keeps.
struct KeptText {
  std::string packed;  // Empty if it keeps nothing.
  std::string target;  // What it is unpacked into.
};

struct LoopText {
  const SplitLoop* site = nullptr;
  std::string calls;           // The variable that collects the calls.
  std::vector<KeptText> kept;  // By arm.
};

class BranchPrinter : public GuardedPrinter {
 public:
  BranchPrinter(const SourceIndex& index, const FunctionInfo& method,
                const MethodContract& contract, const Layout& layout)
      : GuardedPrinter(index, method, contract, layout),
        names_(*method.node),
        output_name_(names_.fresh("expert_output")),
        unused_name_(names_.fresh("_")) {
    if (contract.in_rounds) rounds_ = names_.fresh("calls");
    for (const std::string& set : contract.joined_sets) {
      const bool only = contract.joined_sets.size() == 1 || set.empty();
      calls_[set] =
          names_.fresh(only ? "calls" : concat(set.substr(set.find_first_not_of('_')), "_calls"));
    }
    for (const Region& region : contract.regions) {
      std::visit([&](const auto& site) { prepare(region, site); }, region.site);
    }
  }

  std::string run(std::string indent) {
    std::string functions;
    for (const ExpertFunction& function : functions_) {
      functions += print_expert_code(index(), method(), contract(), layout(), function, indent);
    }
    if (contract().in_rounds) {
      line(indent, concat("with ", boundary(), ".rounds() as ", rounds_, ':'));
      indent += unit();
    }
    for (const std::string& set : contract().joined_sets) {
      line(indent, concat(calls_[set], " = ", boundary(), ".begin(", experts(set), ')'));
    }
    for (const Node* statement : method().body().children) {
      if (statement != method().docstring) print(*statement, indent);
    }
    if (!always_exits(method().body())) line(indent, concat("return ", finished("None")));
    return functions.empty() ? output() : concat(layout().newline, functions, output());
  }

 private:
  [[nodiscard]] std::string boundary() const {
    return concat(method().receiver, '.', format::kBoundary);
  }
  [[nodiscard]] std::string experts(const std::string& set) const {
    return concat(method().receiver, set.empty() ? "" : ".", set);
  }
  [[nodiscard]] std::string finished(std::string value) const {
    if (contract().in_rounds) return concat(rounds_, ".finish(", value, ')');
    for (const std::string& set : contract().joined_sets) {
      value = concat(calls_.at(set), ".finish(", value, ')');
    }
    return value;
  }
  [[nodiscard]] const std::string& calls_of(const Region& region) const {
    return contract().in_rounds ? rounds_ : calls_.at(region.experts);
  }

  void prepare(const Region& region, const StackedCall& site) {
    substitute_text(site.callee, boundary() + ".call");
    // The experts go right before the first argument, which may be on a later line.
    const std::string_view source = index().source();
    Span opening{site.arguments.begin, site.arguments.begin + 1};
    while (true) {
      opening.end = source.find_first_not_of(" \t\f\r\n\\", opening.end);
      if (source[opening.end] != '#') break;
      opening.end = line_end(source, opening.end);
    }
    substitute(opening, [this, opening, set = experts(region.experts)](const std::string& indent) {
      // Including the argument's first byte keeps its line from counting as blank.
      std::string text = reindented({opening.begin, opening.end + 1}, indent);
      text.pop_back();
      const std::size_t last_line = line_begin(text, text.size());
      if (last_line == 0) return concat(text, set, ", ");
      return concat(text, set, ',', newline_near(text, last_line), text.substr(last_line));
    });
  }

  void prepare(const Region& region, const SplitLoop& site) {
    LoopText& text = loops_.emplace_back(LoopText{&site, calls_of(region), {}});
    std::map<std::string, std::string> renamed;
    for (const Arm& arm : site.arms) {
      if (arm.call) prepare_call(*arm.call);
      text.kept.push_back(spell(text.calls, arm.keep, renamed));
    }
  }

  void prepare(const Region& region, const SplitComprehension& site) {
    prepare_call(site.call);
    std::map<std::string, std::string> renamed;
    const std::string& calls = calls_of(region);
    substitute(
        {site.element.begin, site.clauses.end},
        [this, &site, calls, text = spell(calls, site.keep, renamed)](const std::string& indent) {
          std::vector<std::string> arguments = arguments_for(site.call, indent);
          const std::string head = concat(render(site.element, indent), " for ", output_name_, ", ",
                                          text.target, " in ", calls);
          const std::string clauses = render(site.clauses, indent);
          if (!contract().in_rounds) {
            arguments.push_back(text.packed.empty() ? "None" : text.packed);
            return concat(head, ".map(", tuple_text(arguments), ' ', clauses, ')');
          }
          add_keep(site.call, text.packed, arguments);
          return concat(head, ".exchange(", calls, ".add(", join(arguments, ", "), ") ", clauses,
                        ')');
        });
  }

  void prepare(const Region& /*region*/, const ExpertCode& code) {
    const std::string name = define(code, /*is_inline=*/true);
    std::vector<std::string> arguments{name};
    for (const ExpertCode::Input& input : code.inputs) arguments.push_back(input.name);
    const std::string call = concat(boundary(), ".inline(", join(arguments, ", "), ')');
    if (code.variable.empty()) {
      substitute_text(code.result, call);
    } else {
      moved_.back().second = concat(code.variable, " = ", call);
    }
  }

  void prepare(const Region& /*region*/, const Unsplit& site) {
    if (!site.call) return;
    if (site.call->code) define(*site.call->code, /*is_inline=*/false);
    substitute(site.call->call, [this, &call = *site.call](const std::string& indent) {
      return concat(rounds_, ".run(", join(arguments_for(call, indent), ", "), ')');
    });
  }

  void prepare(const Region& /*region*/, const WholeMethod& /*site*/) {}
  void prepare(const Region& /*region*/, const SameSite& /*site*/) {}

  void prepare_call(const MemberCall& call) {
    if (call.code) define(*call.code, /*is_inline=*/false);
    substitute_text(call.call, output_name_);
  }

  std::string define(const ExpertCode& code, bool is_inline) {
    for (const Span statement : code.statements) moved_.emplace_back(statement, "");
    const std::string name = names_.fresh(is_inline ? "run_experts" : "run_expert");
    return functions_.emplace_back(ExpertFunction{name, &code, is_inline}).name;
  }

  // The callee, and then its arguments.
  [[nodiscard]] std::vector<std::string> arguments_for(const MemberCall& call,
                                                       const std::string& indent) const {
    std::vector<std::string> arguments;
    if (call.code) {
      arguments.push_back(std::ranges::find(functions_, &*call.code, &ExpertFunction::code)->name);
      for (const ExpertCode::Input& input : call.code->inputs)
        arguments.push_back(reindented(input.uses.front(), indent));
      return arguments;
    }
    const std::string callee = render(call.callee, indent);
    arguments.push_back(
        call.number ? concat(rounds_, ".numbered(", callee, ", ", render(*call.number, indent), ')')
                    : callee);
    for (const Span argument : call.arguments) arguments.push_back(render(argument, indent));
    return arguments;
  }

  // With `**options`, a `keep` among them must be an error and not be taken for ours.
  void add_keep(const MemberCall& call, const std::string& packed,
                std::vector<std::string>& arguments) const {
    const bool unpacks = std::ranges::any_of(
        call.arguments, [&](Span span) { return span.of(index().source()).starts_with("**"); });
    if (!packed.empty() || unpacks)
      arguments.push_back("keep=" + (packed.empty() ? "None" : packed));
  }

  KeptText spell(const std::string& calls, const std::vector<KeptValue>& keep,
                 std::map<std::string, std::string>& renamed) {
    std::vector<std::string> packed;
    std::vector<std::string> unpacked;
    for (const KeptValue& value : keep) {
      packed.push_back(value.snapshot ? concat(calls, ".snapshot(", value.name, ')') : value.name);
      const auto [name, is_new] = renamed.emplace(value.name, value.name);
      if (is_new && !value.renamed.empty()) {
        name->second = names_.fresh("kept_" + value.name);
        for (const Span use : value.renamed) substitute_text(use, name->second);
      }
      unpacked.push_back(name->second);
    }
    if (packed.empty()) return {{}, unused_name_};
    return {value_or_tuple(packed), value_or_tuple(unpacked)};
  }

  void print(const Node& statement, const std::string& indent) override {
    const std::size_t before = output().size();
    print_or_move(statement, indent);
    // All of a block may have gone to the second half.
    const auto& siblings = statement.parent->children;
    if (&statement == siblings.back() && output().size() == before && at_block_start())
      line(indent, "pass");
  }

  void print_or_move(const Node& statement, const std::string& indent) {
    const auto moved = std::ranges::find(moved_, statement.span, &Moved::first);
    if (moved != moved_.end()) {
      if (!moved->second.empty()) line(indent, moved->second);
      return;
    }
    guard(statement, indent);
    if (statement.is("delete_statement") && in_split_loop(statement)) return;
    for (const LoopText& loop : loops_) {
      if (loop.site->loop == statement.span) return print_halves(statement, loop, indent);
      if (loop.site->loop.contains(statement.span) && !in_second_half_)
        return print_first_half(statement, loop, indent);
    }
    if (statement.is("return_statement") && (!calls_.empty() || contract().in_rounds) &&
        is_own(statement)) {
      print_return(statement, indent);
    } else {
      copy(statement, indent);
    }
  }

  [[nodiscard]] bool in_split_loop(const Node& statement) const {
    return std::ranges::any_of(
        loops_, [&](const LoopText& loop) { return loop.site->loop.contains(statement.span); });
  }

  void print_first_half(const Node& statement, const LoopText& loop, const std::string& indent) {
    const auto& arms = loop.site->arms;
    const auto print_cuts = [&](bool implied, const std::string& at) {
      for (std::size_t i = 0; i < arms.size(); ++i) {
        if (arms[i].start != statement.span || arms[i].is_implied != implied) continue;
        if (implied) line(indent, "else:");
        print_add(statement, loop, i, at);
      }
    };
    print_cuts(false, indent);
    if (std::ranges::none_of(arms, [&](const Arm& arm) {
          return std::ranges::find(arm.second_half, statement.span) != arm.second_half.end();
        })) {
      copy(statement, indent);
    }
    print_cuts(true, indent + unit());
  }

  [[nodiscard]] bool is_own(const Node& statement) const {
    const Node* scope = &statement;
    while (!opens_scope(*scope)) scope = scope->parent;
    return scope == method().node;
  }

  void print_return(const Node& statement, const std::string& indent) {
    std::string value = "None";
    if (!statement.children.empty()) {
      const Node& returned = *statement.children.front();
      value = render(index().with_star(returned), indent);
      if (returned.is("expression_list")) value = concat('(', value, ')');
    }
    comments_above(statement, indent);
    line(indent, concat("return ", finished(value), comment_after(statement.span.end)));
  }

  // `name = expert(rows)` needs no statement in the second half: the loop can assign the name.
  [[nodiscard]] static const Node* direct_target(const Node& statement, const SplitLoop& site) {
    const Arm& arm = site.arms.front();
    if (site.arms.size() > 1) return nullptr;
    const Node& assignment = *statement.children.front();
    const bool direct = arm.second_half.size() > 1 && statement.shape == "$" &&
                        assignment.is("assignment") && assignment.shape == "$=$" &&
                        assignment.get("left").is("identifier") &&
                        unparenthesized(assignment.get("right")).span == arm.call->call;
    return direct ? &assignment.get("left") : nullptr;
  }

  void print_add(const Node& statement, const LoopText& loop, std::size_t number,
                 const std::string& indent) {
    const Arm& arm = loop.site->arms[number];
    std::string packed = loop.kept[number].packed;
    if (loop.site->arms.size() > 1)
      packed = concat('(', number, ", ", packed.empty() ? "None" : packed, ')');
    if (!arm.call) return call_line(indent, loop.calls + ".skip", {"keep=" + packed}, {});
    comments_above(statement, indent);
    const bool direct = direct_target(statement, *loop.site) != nullptr;
    std::vector<std::string> arguments = arguments_for(*arm.call, indent);
    add_keep(*arm.call, packed, arguments);
    call_line(indent, loop.calls + ".add", arguments,
              direct ? comment_after(statement.span.end) : "");
  }

  void print_halves(const Node& statement, const LoopText& loop, const std::string& indent) {
    const SplitLoop& site = *loop.site;
    comments_above(statement, indent);
    if (!site.guarded_writes.empty()) {
      call_line(
          indent, loop.calls + ".guard",
          {"reads=" + tuple_text(site.guarded_reads), "writes=" + tuple_text(site.guarded_writes)},
          {});
    }
    copy_without_comments_above(statement, indent);
    in_second_half_ = true;
    std::string outputs = loop.calls + ".exchange()";
    if (!site.modes.empty()) {
      const std::string name = names_.fresh("expert_outputs");
      line(enter(site.modes, indent), concat(name, " = ", outputs));
      outputs = name;
    }
    const std::string source = concat(" in ", outputs, ':');
    if (site.arms.size() == 1) {
      const Node* direct = direct_target(statement_at(statement, site.arms.front().start), site);
      line(indent, concat("for ", direct != nullptr ? direct->text : output_name_, ", ",
                          loop.kept.front().target, source));
      print_second_half(statement, site, site.arms.front(), direct != nullptr, indent + unit());
    } else {
      const std::string arm = names_.fresh("arm");
      const std::string kept = names_.fresh("kept");
      line(indent, concat("for ", output_name_, ", (", arm, ", ", kept, ')', source));
      const std::string inner = concat(indent, unit(), unit());
      for (std::size_t i = 0; i < site.arms.size(); ++i) {
        const bool is_last = i + 1 == site.arms.size();
        line(indent + unit(),
             is_last ? "else:" : concat(i == 0 ? "if " : "elif ", arm, " == ", i, ':'));
        if (!loop.kept[i].packed.empty()) line(inner, concat(loop.kept[i].target, " = ", kept));
        print_second_half(statement, site, site.arms[i], false, inner);
      }
    }
    in_second_half_ = false;
  }

  // Prints a `with` for each. Returns the indentation of the innermost body.
  std::string enter(std::span<const Mode> modes, std::string indent) {
    for (const Mode& mode : modes) {
      line(indent, concat("with ", render(mode.manager, indent), ':'));
      indent += unit();
    }
    return indent;
  }

  void print_second_half(const Node& loop, const SplitLoop& site, const Arm& arm, bool is_direct,
                         const std::string& indent) {
    bool has_entered = false;  // Later statements only leave modes.
    for (const Span span : arm.second_half) {
      const Node& statement = statement_at(loop, span);
      const bool has_call = arm.call && span == arm.start;
      if (has_call ? is_direct : statement.is("delete_statement")) continue;
      const auto depth = static_cast<std::size_t>(std::ranges::count_if(
          site.modes, [&](const Mode& mode) { return mode.body.contains(span); }));
      if (!std::exchange(has_entered, true)) enter({site.modes.data(), depth}, indent);
      std::string inner = indent;
      for (std::size_t i = 0; i < depth; ++i) inner += unit();
      if (!has_call) comments_above(statement, inner);
      copy_without_comments_above(statement, inner);
    }
    if (at_block_start()) line(indent, "pass");
  }

  using Moved = std::pair<Span, std::string>;  // A statement, and what takes its place.

  Names names_;
  std::string output_name_;
  std::string unused_name_;
  std::string rounds_;
  std::map<std::string, std::string> calls_;
  std::vector<LoopText> loops_;
  std::vector<ExpertFunction> functions_;
  std::vector<Moved> moved_;
  bool in_second_half_ = false;
};

// Whether the branch would only repeat the original within its rounds.
bool is_unchanged(const MethodContract& contract) {
  return contract.in_rounds && contract.own_exchanges.empty() &&
         std::ranges::all_of(contract.regions, [](const Region& region) {
           const auto* site = std::get_if<Unsplit>(&region.site);
           return site != nullptr ? !site->call : std::holds_alternative<SameSite>(region.site);
         });
}

// The boundary's method that runs the original as it is. Empty if the branch is a copy.
std::string_view call_around_original(const MethodContract& contract) {
  if (!contract.regions.empty() && std::holds_alternative<WholeMethod>(contract.regions[0].site))
    return contract.regions[0].kind == RegionKind::kGather ? "gathered" : "declared";
  return is_unchanged(contract) ? "stepwise" : "";
}

}  // namespace

std::string print_branch(const SourceIndex& index, const FunctionInfo& method,
                         const MethodContract& contract, const Layout& layout,
                         std::string_view original) {
  if (const std::string_view call = call_around_original(contract); !call.empty()) {
    const std::string indent = layout.body_indent + layout.unit;
    std::vector<std::string> arguments = forwarded_arguments(method, 1);
    arguments.insert(arguments.begin(), concat(method.receiver, '.', original));
    const std::string head = concat("return ", method.receiver, '.', format::kBoundary, '.', call);
    return concat(indent, layout.call(indent, head, arguments), layout.newline);
  }
  BranchPrinter printer(index, method, contract, layout);
  return printer.run(layout.body_indent + layout.unit);
}

}  // namespace epweave
