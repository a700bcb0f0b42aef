// Package yamldoc turns the bytes of a YAML or JSON file into nodes that know
// their file and line, within fixed limits.
package yamldoc

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/agext/levenshtein"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Limits of one file.
const (
	MaxBytes = 16 << 20
	MaxDepth = 200
	MaxNodes = 1_000_000 // after aliases are expanded
	// BytesPerNode is how much text counts as one more node, so that repeating
	// a long value is limited too.
	BytesPerNode = 64
)

// Source is a place in a file. Line is zero for the file as a whole.
type Source struct {
	File string
	Line int
}

func (s Source) String() string {
	if s.Line == 0 {
		return s.File
	}
	return s.File + ":" + strconv.Itoa(s.Line)
}

// MarshalText implements encoding.TextMarshaler.
func (s Source) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// Errorf returns an [*Error] at s.
func (s Source) Errorf(format string, args ...any) error {
	return &Error{Source: s, Err: fmt.Errorf(format, args...)}
}

// TooDeep returns the error for input past MaxDepth.
func (s Source) TooDeep() error { return s.Errorf("nesting is deeper than the limit of %d", MaxDepth) }

// TooMany returns the error for input past MaxNodes.
func (s Source) TooMany() error {
	return s.Errorf("the file expands past the limit of a million nodes; split it, or repeat less")
}

// Error is a mistake at a place in a file.
type Error struct {
	Source Source
	Err    error
}

func (e *Error) Error() string { return e.Source.String() + ": " + e.Err.Error() }
func (e *Error) Unwrap() error { return e.Err }

// ReadAll reads r, and stops one byte past MaxBytes, so that [Text] refuses
// an endless input.
func ReadAll(r io.Reader) ([]byte, error) { return io.ReadAll(io.LimitReader(r, MaxBytes+1)) }

// ReadFile is [ReadAll] for a path.
func ReadFile(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }() // nothing was written
	return ReadAll(f)
}

// decode honours a byte order mark of UTF-8 or UTF-16, and takes any other file for UTF-8.
func decode(name string, data []byte) ([]byte, error) {
	at := Source{File: name}
	if len(data) > MaxBytes {
		return nil, at.Errorf("the file is larger than the limit of %d MiB; split it", MaxBytes>>20)
	}
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil || bytes.IndexByte(text, 0) >= 0 {
		return nil, at.Errorf("the file is not text; save it as UTF-8, or as UTF-16 with a byte order mark")
	}
	return text, nil
}

// notUTF8 stands in for bytes that are not UTF-8, which the parsers would
// refuse even in a comment. Unicode keeps this code point for such private use.
const notUTF8 = "\uFDD0"

// Text returns data as UTF-8 with plain newlines and no byte order mark. Bytes
// that are not UTF-8 are marked, so that [CheckUTF8] finds them in a value.
func Text(name string, data []byte) ([]byte, error) {
	text, err := decode(name, data)
	if err != nil {
		return nil, err
	}
	text = bytes.ToValidUTF8(text, []byte(notUTF8))
	// The last pair is for marked files that were joined with cat.
	for _, pair := range [][2]string{{"\r\n", "\n"}, {"\r", "\n"}, {"\n\uFEFF", "\n"}} {
		if bytes.Contains(text, []byte(pair[0])) {
			text = bytes.ReplaceAll(text, []byte(pair[0]), []byte(pair[1]))
		}
	}
	return text, nil
}

// CheckUTF8 refuses a piece of a [Text] that was not UTF-8 in the file. The piece starts at at.
func CheckUTF8(at Source, piece string) error {
	before, _, found := strings.Cut(piece, notUTF8)
	if !found {
		return nil
	}
	at.Line += strings.Count(before, "\n")
	return at.Errorf("this value is not UTF-8; save the file as UTF-8")
}

// Exact is [Text] for a file that is passed on, and so must lose no character,
// not even in a comment. It leaves line ends as they are, unless all are CR.
func Exact(name string, data []byte) ([]byte, error) {
	text, err := decode(name, data)
	if err != nil {
		return nil, err
	}
	if !bytes.Contains(text, []byte("\n")) {
		text = bytes.ReplaceAll(text, []byte("\r"), []byte("\n"))
	}
	at := Source{File: name}
	for line := range bytes.Lines(text) {
		at.Line++
		if !utf8.Valid(line) {
			return nil, at.Errorf("the file is not valid UTF-8, and a character would be lost; save it as UTF-8")
		}
	}
	return text, nil
}

// Nearest returns the choice that is spelled most like word, or "" if there
// are no choices.
func Nearest(word string, choices []string) string {
	const longest = 64 // bounds the work on a word that is no near miss anyway
	word = strings.ToLower(word[:min(len(word), longest)])
	best, most := "", -1.0
	for _, choice := range choices {
		if score := levenshtein.Match(word, strings.ToLower(choice), nil); score > most {
			best, most = choice, score
		}
	}
	return best
}

// Resembles reports whether word could be a slip for other.
func Resembles(word, other string) bool {
	return levenshtein.Distance(word, other, nil) <= max(2, len(word)/3) && levenshtein.Similarity(word, other, nil) > 0.3
}
