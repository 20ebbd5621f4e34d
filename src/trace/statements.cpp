#include <algorithm>

#include "syntax/nodes.h"
#include "text/strings.h"
#include "trace/interpreter.h"

namespace epweave::trace {
namespace {

// Python's C3 order, as far as keeping only the last mention of each class gives it.
std::vector<Object*> lineage_of(Object& type, const std::vector<Object*>& bases) {
  std::vector<Object*> lineage{&type};
  for (const Object* base : bases) {
    for (Object* ancestor : base->lineage) {
      std::erase(lineage, ancestor);
      lineage.push_back(ancestor);
    }
  }
  return lineage;
}

const Node* child_of_type(const Node& node, std::string_view type) {
  const auto found = std::ranges::find(node.children, type, &Node::type);
  return found == node.children.end() ? nullptr : *found;
}

}  // namespace

Interpreter::Outcome Interpreter::run(const Node& statement, Object& frame) {
  const Step step(*this);
  if (statement.is({"block", "module"})) {
    for (const Node* child : statement.children) {
      if (const Outcome outcome = run(*child, frame); outcome.flow != Flow::kNext) return outcome;
    }
    return {};
  }
  if (!frame.unit->is_library) here_ = {frame.unit, statement.span.begin, {}};
  if (statement.is("expression_statement")) {
    for (const Node* child : statement.children) {
      if (child->is({"assignment", "augmented_assignment"})) {
        run_assignment(*child, frame);
      } else if (!child->is("string")) {
        evaluate(*child, frame);
      }
    }
  } else if (statement.is("if_statement")) {
    return run_if(statement, 0, frame);
  } else if (statement.is({"for_statement", "while_statement"})) {
    return run_loop(statement, frame);
  } else if (statement.is("return_statement")) {
    return {Flow::kReturn,
            statement.children.empty() ? Value() : evaluate(*statement.children[0], frame)};
  } else if (statement.is({"function_definition", "class_definition", "decorated_definition"})) {
    define(statement, frame);
  } else if (statement.is({"import_statement", "import_from_statement"})) {
    import_names(statement, frame);
  } else if (statement.is("raise_statement")) {
    throw Raised{reason(concat("building the model reaches ", quoted(statement)))};
  } else if (statement.is("assert_statement")) {
    if (truth(evaluate(*statement.children.at(0), frame)) == false) {
      throw Raised{reason(concat("building the model fails ", quoted(statement)))};
    }
  } else if (statement.is({"break_statement", "continue_statement"})) {
    return {statement.is("break_statement") ? Flow::kBreak : Flow::kContinue};
  } else if (statement.is("try_statement")) {
    return run_try(statement, frame);
  } else if (statement.is("with_statement") &&
             find_node(*statement.children.at(0),
                       [](const Node& node) { return node.is("as_pattern"); }) == nullptr) {
    return run(statement.get("body"), frame);
  } else if (statement.is("delete_statement")) {
    remove(*statement.children.at(0), frame);
  } else if (statement.is("global_statement")) {
    // A constructor that rebinds a global changes what every later one sees.
    throw error(codes::kCannotTell, here_, concat(quoted(statement), " cannot be followed"));
  } else if (!statement.is({"pass_statement", "future_import_statement", "type_alias_statement"})) {
    throw Unfollowed{reason(concat(quoted(statement), " cannot be followed"))};
  }
  return {};
}

// Children from the third on are the `elif` and `else` clauses.
Interpreter::Outcome Interpreter::run_if(const Node& statement, std::size_t clause, Object& frame) {
  const Step step(*this);
  if (clause >= statement.children.size()) return {};
  const Node& branch = clause == 0 ? statement : *statement.children[clause];
  if (branch.is("else_clause")) return run(branch.get("body"), frame);
  const Value condition = evaluate(branch.get("condition"), frame);
  const Path yes = [&] { return run(branch.get("consequence"), frame); };
  const Path no = [&] { return run_if(statement, std::max<std::size_t>(clause + 1, 2), frame); };
  if (const auto known = truth(condition)) return *known ? yes() : no();
  return either(because_of({condition}, Risk::kData, "this condition is not known"), yes, no);
}

Interpreter::Outcome Interpreter::run_loop(const Node& statement, Object& frame) {
  const bool is_for = statement.is("for_statement");
  const Node& body = statement.get("body");
  const Value source = is_for ? evaluate(statement.get("right"), frame) : Value();
  const Object* known = is_for ? elements(source) : nullptr;
  if (is_for && known == nullptr) {
    const Unknown element = because_of({source}, risk_of(source), "this loop cannot be followed");
    const Path once = [&]() -> Outcome {
      assign(statement.get("left"), element, frame);
      const Outcome outcome = run(body, frame);
      return outcome.flow == Flow::kReturn ? outcome : Outcome();
    };
    // The second round sees what the first one changed as unknown.
    for (int round = 0; round < 2; ++round) either(element, once, [] { return Outcome(); });
    if (statement.find("alternative") != nullptr) throw Unfollowed{element.reason};
    return {};
  }
  for (std::size_t i = 0; !is_for || i < known->items.size(); ++i) {
    if (is_for) {
      assign(statement.get("left"), Value(known->items[i]), frame);
    } else {
      const Value condition = evaluate(statement.get("condition"), frame);
      const auto goes_on = truth(condition);
      if (!goes_on) throw Unfollowed{because_of({condition}, Risk::kData, "no end shows").reason};
      if (!*goes_on) break;
    }
    const Outcome outcome = run(body, frame);
    if (outcome.flow == Flow::kBreak) return {};
    if (outcome.flow == Flow::kReturn) return outcome;
  }
  const Node* otherwise = statement.find("alternative");
  return otherwise == nullptr ? Outcome() : run(otherwise->get("body"), frame);
}

// Which exceptions the body raises is not known, so a handler is one more path.
Interpreter::Outcome Interpreter::run_try(const Node& statement, Object& frame) {
  std::function<Outcome(std::size_t)> from = [&](std::size_t clause) -> Outcome {
    const Path own = [&] {
      if (clause > 0) return run(*statement.children[clause]->children.back(), frame);
      const Outcome outcome = run(statement.get("body"), frame);
      const Node* otherwise = child_of_type(statement, "else_clause");
      if (outcome.flow != Flow::kNext || otherwise == nullptr) return outcome;
      return run(otherwise->get("body"), frame);
    };
    const Step step(*this);
    if (clause + 1 == statement.children.size() ||
        !statement.children[clause + 1]->is("except_clause")) {
      return own();
    }
    return either(unknown(Risk::kData, "whether this `try` fails is not known"), own,
                  [&] { return from(clause + 1); });
  };
  const Outcome outcome = from(0);
  if (const Node* last = child_of_type(statement, "finally_clause")) {
    run(*last->children.back(), frame);
  }
  return outcome;
}

Value Interpreter::run_assignment(const Node& node, Object& frame) {
  const Node& left = node.get("left");
  const Node* right = node.find("right");
  if (node.find("type") != nullptr && left.is("identifier")) frame.keys.emplace_back(left.text);
  if (right == nullptr) return {};
  Value value = right->is("assignment") ? run_assignment(*right, frame) : evaluate(*right, frame);
  if (node.is("augmented_assignment")) {
    const Value old = evaluate(left, frame);
    const std::string_view symbol = std::string_view(node.shape).substr(1, node.shape.size() - 3);
    if (symbol == "+" && (as_object(old, Kind::kList) || as_object(old, Kind::kInstance))) {
      if (const auto extend = find_attribute(old, "extend"); extend && as_object(*extend)) {
        call(*extend, {{value}});
        return old;
      }
    }
    value = operate(symbol, old, value);
  }
  assign(left, value, frame);
  return value;
}

void Interpreter::assign(const Node& target, const Value& value, Object& frame) {
  if (target.is("identifier")) return changing(frame).set(target.text, value);
  if (target.is("attribute")) {
    return set_attribute(evaluate(target.get("object"), frame), target.get("attribute").text,
                         value);
  }
  if (target.is("subscript")) {
    const Value owner = evaluate(target.get("value"), frame);
    return set_item(owner, evaluate(target.get("subscript"), frame), value);
  }
  if (target.shape == "($)") return assign(*target.children[0], value, frame);
  const Object* known = elements(value);
  const bool fits = known != nullptr && known->items.size() == target.children.size() &&
                    std::ranges::none_of(target.children, [&](const Node* child) {
                      return frame.unit->index.is_starred(*child);
                    });
  const std::vector<Value> parts =
      fits ? known->items
           : std::vector<Value>(target.children.size(),
                                because_of({value}, risk_of(value), "this cannot be unpacked"));
  for (std::size_t i = 0; i < parts.size(); ++i) assign(*target.children[i], parts[i], frame);
}

void Interpreter::remove(const Node& target, Object& frame) {
  if (target.is("attribute")) {
    Arguments arguments{{evaluate(target.get("object"), frame), target.get("attribute").text}};
    call_native("delattr", arguments);
  } else if (target.is("subscript")) {
    const Value owner = evaluate(target.get("value"), frame);
    Arguments arguments{{owner, evaluate(target.get("subscript"), frame)}};
    if (!call_special(owner, "__delitem__", {arguments.positional[1]})) {
      call_native("_remove", arguments);
    }
  } else {
    for (const Node* child : target.children) remove(*child, frame);
  }
}

// Decorators other than these are taken to leave the module tree alone.
void Interpreter::define(const Node& statement, Object& frame) {
  const Node* inner = statement.find("definition");
  const Node& node = inner != nullptr ? *inner : statement;
  const bool is_class = node.is("class_definition");
  Object* object = is_class ? define_class(node, frame) : make(Kind::kFunction);
  object->name = node.get("name").text;
  object->node = &node;
  object->unit = frame.unit;
  // A method does not see its class's names.
  object->outer = frame.node != nullptr ? frame.outer : &frame;
  if (frame.node != nullptr && !is_class) object->type = frame.type;
  std::string_view name = object->name;
  for (const Node* decorator : statement.children) {
    if (!decorator->is("decorator")) continue;
    const std::string_view text = decorator->children.at(0)->text;
    if (text.ends_with("property")) object->binding = Binding::kProperty;
    if (text == "staticmethod") object->binding = Binding::kStatic;
    if (text == "classmethod") object->binding = Binding::kClass;
    if (text.ends_with(".setter")) name = text;
    if (text.substr(0, text.find('(')).ends_with("dataclass")) object->is_dataclass = true;
  }
  changing(frame).set(name, object);
}

Object* Interpreter::define_class(const Node& node, Object& frame) {
  Object* type = make(Kind::kClass);
  type->name = node.get("name").text;
  type->unit = frame.unit;
  std::vector<Object*> bases;
  const Node* written = node.find("superclasses");
  for (const Node* base :
       written != nullptr ? written->children : std::pmr::vector<const Node*>()) {
    if (base->is("keyword_argument")) continue;
    const Value value = evaluate(base->is("subscript") ? base->get("value") : *base, frame);
    if (Object* known = as_object(value, Kind::kClass)) {
      bases.push_back(known);
      if (known->unseen_base) type->unseen_base = known->unseen_base;
    } else {
      type->unseen_base = because_of({value}, Risk::kWeights, "a base class is not known");
    }
  }
  type->lineage = lineage_of(*type, bases);

  Object& body = *make(Kind::kFrame);
  body.outer = &frame;
  body.unit = frame.unit;
  body.type = type;
  body.node = &node;
  run(node.get("body"), body);
  type->attributes = body.attributes;
  type->items = body.keys;
  return type;
}

}  // namespace epweave::trace
