// Package yamldoc turns the bytes of a YAML or JSON file into nodes that know
// their file and line, whatever the encoding, and within fixed limits.
package yamldoc

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"

	"github.com/agext/levenshtein"
	"golang.org/x/text/encoding/unicode"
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

// Text returns data as UTF-8 with plain newlines and no byte order mark.
func Text(name string, data []byte) ([]byte, error) {
	if len(data) > MaxBytes {
		return nil, Source{File: name}.Errorf("the file is larger than the limit of %d MiB; split it", MaxBytes>>20)
	}
	if order, ok := utf16Order(data); ok {
		var err error
		if data, err = unicode.UTF16(order, unicode.UseBOM).NewDecoder().Bytes(data); err != nil {
			return nil, Source{File: name}.Errorf("the file is not valid UTF-16 (%w); save it as UTF-8", err)
		}
	}
	if bytes.IndexByte(data, 0) >= 0 {
		return nil, Source{File: name}.Errorf("the file is not text; save it as UTF-8 or UTF-16")
	}
	// A legacy encoding shows in comments and descriptions. Names and numbers
	// are ASCII, so a replaced character cannot pass for one.
	data = bytes.ToValidUTF8(data, []byte("\uFFFD"))
	data = bytes.TrimLeft(data, "\uFEFF")
	// The last pair is for marked files that were joined with cat.
	for _, pair := range [][2]string{{"\r\n", "\n"}, {"\r", "\n"}, {"\n\uFEFF", "\n"}} {
		if bytes.Contains(data, []byte(pair[0])) {
			data = bytes.ReplaceAll(data, []byte(pair[0]), []byte(pair[1]))
		}
	}
	return data, nil
}

// utf16Order tells UTF-16 by its mark, or by the zero byte of a first ASCII character.
func utf16Order(data []byte) (unicode.Endianness, bool) {
	switch {
	case len(data) < 2:
	case data[0] == 0xFF && data[1] == 0xFE, data[0] != 0 && data[1] == 0:
		return unicode.LittleEndian, true
	case data[0] == 0xFE && data[1] == 0xFF, data[0] == 0 && data[1] != 0:
		return unicode.BigEndian, true
	}
	return unicode.BigEndian, false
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
