#include "core/export/searches.h"

#include <algorithm>
#include <random>

#include "core/base/limit.h"

namespace pf {
namespace {

constexpr char kKnown[] =
    "max_new_tokens, min_new_tokens, num_beams, num_return_sequences, length_penalty, do_sample, "
    "temperature, top_k, top_p, min_p, seed, repetition_penalty, presence_penalty, "
    "no_repeat_ngram_size and timeout_ms";

std::string as_line(const char* text) {
  std::istringstream words(text ? text : "");
  std::string line = "options";
  for (std::string word; words >> word;) line += " " + word;
  return line;
}

uint64_t fresh_seed() {
  std::random_device device;
  return uint64_t{device()} << 32 | device();
}

}  // namespace

Options::Options(const char* text) : line_(as_line(text)), record_(line_) {}

void Searches::add(Record& record) {
  if (record.kind() == "defaults") {
    samples_ = record.flag("do_sample");
    beams_ = record.size("num_beams");
    returned_ = record.size("num_return_sequences");
    positions_ = record.integer("max_positions", 1, kMaxSize, 0);
    long_limit_ = record.integer("long_limit", 1, kMaxSize, 0);
    return record.require_all_read();
  }
  require(record.kind() == "search", "the record '", record.kind(), "' is unknown");
  Fields& fields = by_method_[record.choice<Method>("method", {"greedy", "sampling", "beams"})];
  for (std::string_view key : record.unread_keys()) fields.emplace(key, record.text(key));
}

const Searches::Fields& Searches::stored(Method method) const {
  constexpr const char* kNames[] = {"greedy search", "sampling", "beam search"};
  const auto found = by_method_.find(method);
  require(found != by_method_.end(), "the export's settings do not allow ",
          kNames[static_cast<int>(method)], "; `generate` in Python says which one is in the way");
  return found->second;
}

// The export's limit is cut to fit a prompt, and may count from the source's length. A caller's is
// taken as it is, or refused.
void Searches::override_lengths(Options& options, Fields& fields) const {
  if (options->has("max_new_tokens")) {
    fields["max_new_tokens"] = std::to_string(options->size("max_new_tokens"));
    fields.erase("relative_length");
    fields.erase("max_positions");
    if (positions_)
      fields.insert({{"max_positions", std::to_string(positions_)}, {"whole_limit", "1"}});
  } else if (long_limit_) {
    fields["max_new_tokens"] = std::to_string(std::min(long_limit_, Limit::output().value()));
  }
  if (!options->has("min_new_tokens")) return;
  const int least = options->integer("min_new_tokens", 0, kMaxSize);
  const std::string& most = fields["max_new_tokens"];
  require(fields.count("relative_length") || least <= std::strtol(most.c_str(), nullptr, 10),
          "min_new_tokens is ", least, "; it must not exceed max_new_tokens, ", most);
  fields["min_new_tokens"] = std::to_string(least);
}

ChosenSearch Searches::choose(const char* overrides, bool streams) const {
  Options options(overrides);
  const int given_beams = options->integer("num_beams", 1, kMaxSize, 0);
  const int given_returned = options->integer("num_return_sequences", 1, kMaxSize, 0);
  const bool samples = options->integer("do_sample", 0, 1, samples_ && given_beams <= 1);
  require(!samples || given_beams <= 1, "do_sample=1 needs num_beams=1, not ", given_beams);
  require(!streams || std::max(given_beams, given_returned) <= 1,
          given_beams > 1 ? "num_beams is " : "num_return_sequences is ",
          given_beams > 1 ? given_beams : given_returned, "; a callback follows one hypothesis");
  const int beams = samples || streams ? 1 : given_beams ? given_beams : beams_;
  const int returned = streams ? 1 : given_returned ? given_returned : returned_;
  require(samples || given_returned <= beams, "num_return_sequences is ", given_returned,
          "; without sampling it must not exceed num_beams, ", beams);

  // With one beam, PaddleNLP's v2 still differs from greedy search.
  const auto has_rule = [&](const char* rule) {
    const auto found = by_method_.find(Method::kBeams);
    return found != by_method_.end() && found->second.count("rule") &&
           found->second.at("rule") == rule;
  };
  const bool by_beam = !samples && !streams && (beams > 1 || has_rule("v2"));
  Fields fields = stored(samples ? Method::kSampling : by_beam ? Method::kBeams : Method::kGreedy);
  fields["beams"] = std::to_string(beams);
  fields["returned"] = std::to_string(std::min(returned, beams));
  override_lengths(options, fields);

  // These have the request's names, and its reader checks their values. One that the method does
  // not read may have only a value at which it would do nothing.
  const auto pass_on = [&](const char* key, const char* need = nullptr,
                           std::initializer_list<float> neutral = {}) {
    if (!options->has(key)) return;
    const float value = options->real(key);
    if (!need) fields[key] = options->text(key);
    require(!need || std::count(neutral.begin(), neutral.end(), value), key, "=",
            options->text(key), " would have no effect: it needs ", need);
  };
  for (auto key : {"repetition_penalty", "presence_penalty", "no_repeat_ngram_size", "timeout_ms"})
    pass_on(key);
  const char* sampling = samples ? nullptr : "do_sample=1";
  pass_on("temperature", sampling, {1});
  pass_on("top_k", sampling, {0, 50});
  pass_on("top_p", sampling, {1});
  pass_on("min_p", sampling, {0});
  if (by_beam && has_rule("v1")) {
    pass_on("length_penalty", "a beam search other than this model's, PaddleNLP's v1", {0});
  } else {
    pass_on("length_penalty", by_beam ? nullptr : "num_beams above 1", {1});
  }

  ChosenSearch chosen{.fields = "",
                      .draws = samples ? returned : 1,
                      .hypotheses = samples ? returned : std::min(returned, beams),
                      .seed = {}};
  if (options->has("seed")) chosen.seed = options->unsigned_integer("seed", UINT64_MAX);
  require(samples || !chosen.seed, "seed would have no effect: it needs do_sample=1");
  if (samples && !chosen.seed) chosen.seed = fresh_seed();
  for (std::string_view key : options->unread_keys())
    fail(PF_INVALID, "'", key, "' is not an option; the options are ", kKnown);
  for (const auto& [key, value] : fields) chosen.fields += " " + key + "=" + value;
  return chosen;
}

}  // namespace pf
