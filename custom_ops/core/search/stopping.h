// Whether a token ends its hypothesis, as an end id, a stop word or a stop text.
#pragma once

#include "core/search/search.h"

namespace pf {

// Whether the `count` tokens, followed by `token`, end with a word of the list.
PF_SHARED bool completes_word(const Search& s, Words list, const int32_t* tokens, int count,
                              int token) {
  for (int at = list.first; at < list.last; at += 1 + s.words[at]) {
    const int context = s.words[at] - 1;
    const int32_t* word = s.words + at + 1;
    if (word[context] == token && context <= count &&
        same_tokens(word, tokens + count - context, context)) {
      return true;
    }
  }
  return false;
}

// Whether the `size` bytes of `text` end in `token`, just before byte `end` of the table. The match
// runs backwards, and goes on into the `count` tokens before.
PF_SHARED bool text_ends_at(const TokenTexts& texts, const int32_t* text, int size,
                            const int32_t* tokens, int count, int token, int end) {
  for (int start = texts.start(token); size > 0;) {
    if (end > start) {
      if (texts.bytes[--end] != text[--size]) return false;
    } else {
      if (count == 0) return false;
      start = texts.start(tokens[--count]);
      end = texts.start(tokens[count] + 1);
    }
  }
  return true;
}

PF_SHARED bool completes_text(const Search& s, Words list, const int32_t* tokens, int count,
                              int token) {
  const TokenTexts& texts = s.token_texts;
  for (int at = list.first; at < list.last; at += 1 + s.words[at]) {
    for (int end = texts.start(token) + 1; end <= texts.start(token + 1); ++end) {
      if (text_ends_at(texts, s.words + at + 1, s.words[at], tokens, count, token, end))
        return true;
    }
  }
  return false;
}

// A candidate, marked as ended if its last token ends it.
PF_SHARED Hypothesis with_end(const Search& s, Hypothesis h) {
  if (h.parent < 0 || h.ended) return h;
  const int32_t* earlier = s.history_of(h.parent) + s.sentence.prompt_length;
  h.ended = completes_word(s, s.options.end_ids, earlier, h.length - 1, h.token) ||
            completes_word(s, s.own.stop_words, earlier, h.length - 1, h.token) ||
            completes_text(s, s.own.stop_texts, earlier, h.length - 1, h.token);
  return h;
}

}  // namespace pf
