"""Samples for strings."""

import functools

import tensorflow as tf

from tests.oracle import T
from tests.rules.samples import raw, sample, sample_each

NUMBERS, TEXT = T((7, 5), dtype="int32", high=999), T((7, 5), dtype="string", high=999)


@functools.cache
def table():
    with tf.init_scope():
        entries = tf.lookup.KeyValueTensorInitializer([0, 1, 5], [7, 8, 9])
        return tf.lookup.StaticHashTable(entries, -1)


sample("LookupTableFindV2", lambda keys: table().lookup(keys), T((7, 5), dtype="int32"))

sample_each("AsString UnicodeScript", NUMBERS)
sample_each("StringLength StringLower StringStrip StringToNumber StringUpper", TEXT)
sample_each("StringToHashBucket StringToHashBucketFast", TEXT, num_buckets=11)
sample(
    "StringToHashBucketStrong EncodeBase64 DecodeBase64 UnicodeTranscode DecodePaddedRaw",
    lambda text: [
        tf.strings.to_hash_bucket_strong(text, 11, [1, 2]),
        tf.io.decode_base64(tf.io.encode_base64(text)),
        tf.strings.unicode_transcode(text, "UTF-8", "UTF-16-BE", errors="strict"),
        tf.io.decode_raw(text, tf.uint8, fixed_length=3),
    ],
    TEXT,
)
sample(
    "RegexFullMatch RegexReplace StaticRegexFullMatch StaticRegexReplace",
    lambda text: [
        raw("RegexFullMatch", text, ".*1.*"),
        raw("RegexReplace", text, "[0-4]", "x"),
        tf.strings.regex_full_match(text, ".*1.*"),
        tf.strings.regex_replace(text, "[0-4]", "x"),
    ],
    TEXT,
)
sample(
    "StringJoin ReduceJoin Fingerprint Substr",
    lambda text: [
        tf.strings.join([text, "-", text]),
        tf.strings.reduce_join(text, 1),
        tf.fingerprint(text),
        tf.strings.substr(text, 1, 2),
    ],
    TEXT,
)
