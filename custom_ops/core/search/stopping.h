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

PF_SHARED bool ends_hypothesis(const Search& s, const SentenceOptions& own, const int32_t* tokens,
                               int count, int token) {
  return completes_word(s, s.options.end_ids, tokens, count, token) ||
         completes_word(s, own.stop_words, tokens, count, token) ||
         completes_text(s, own.stop_texts, tokens, count, token);
}

}  // namespace pf
