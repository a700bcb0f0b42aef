package yamldoc

import (
	"bytes"
	"unicode/utf8"
)

// Exact is [Text] for a file that is passed on, and so must lose no character.
// It refuses a legacy encoding, and changes nothing in UTF-8 that has \n in it.
func Exact(name string, data []byte) ([]byte, error) {
	text, err := Text(name, data)
	if _, wide := utf16Order(data); wide || err != nil {
		return text, err
	}
	at := Source{File: name}
	for line := range bytes.Lines(data) {
		if at.Line++; !utf8.Valid(line) {
			return nil, at.Errorf("the file is not valid UTF-8, and a character would be lost; save it as UTF-8")
		}
	}
	if !bytes.Contains(data, []byte("\n")) && bytes.Contains(data, []byte("\r")) {
		return text, nil
	}
	return data, nil
}
