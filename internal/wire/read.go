package wire

import (
	"slices"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json"

	"github.com/berth/berth/api"
)

// reader steps through a document. Its methods report whether they understood
// what came next; after false, the reader and what it filled are of no use.
type reader struct {
	// rest is a string, so that the texts read from it share its memory.
	rest string
}

func readClaim(data []byte, c *api.Claim) bool {
	*c = api.Claim{}
	r, members := reader{string(data)}, claimMembers(c)
	return r.object(members[:]) && r.skipSpace() == ""
}

func (r *reader) skipSpace() string {
	for r.rest != "" && isSpace(r.rest[0]) {
		r.rest = r.rest[1:]
	}
	return r.rest
}

func isSpace(c byte) bool { return c == ' ' || c == '\n' || c == '\r' || c == '\t' }

// take passes over a punctuation mark, if that comes next.
func (r *reader) take(mark byte) bool {
	if r.skipSpace() == "" || r.rest[0] != mark {
		return false
	}
	r.rest = r.rest[1:]
	return true
}

// object reads known members, each at most once.
func (r *reader) object(members []member) bool {
	if !r.take('{') {
		return false
	}
	var seen uint64
	for !r.take('}') {
		if seen != 0 && !r.take(',') {
			return false
		}
		name, ok := r.plainText()
		i := slices.IndexFunc(members, func(m member) bool { return m.name == name })
		if !ok || i < 0 || seen&(1<<i) != 0 || !r.take(':') || !r.value(members[i].value) {
			return false
		}
		seen |= 1 << i
	}
	return true
}

func (r *reader) ports(into *[]api.Port) bool {
	ports := make([]api.Port, 0, min(strings.Count(r.rest, "{"), 16))
	for !r.take(']') {
		if len(ports) > 0 && !r.take(',') {
			return false
		}
		ports = append(ports, api.Port{})
		if members := portMembers(&ports[len(ports)-1]); !r.object(members[:]) {
			return false
		}
	}
	*into = ports
	return true
}

func (r *reader) value(into any) (ok bool) {
	switch v := into.(type) {
	case *string:
		*v, ok = r.plainText()
	case *int:
		*v, ok = r.plainNumber()
	case **bool:
		if r.rest, ok = strings.CutPrefix(r.skipSpace(), "true"); ok {
			*v = new(true)
		}
	case *[]api.Port:
		if r.take('[') {
			return r.ports(v)
		}
	}
	return ok || json.Unmarshal([]byte(r.anyValue()), into, json.RejectUnknownMembers(true)) == nil
}

// plainText reads a string of ASCII without escapes, or else reads nothing.
func (r *reader) plainText() (string, bool) {
	s := r.skipSpace()
	if s == "" || s[0] != '"' {
		return "", false
	}
	for i := 1; i < len(s) && ' ' <= s[i] && s[i] <= '~' && s[i] != '\\'; i++ {
		if s[i] == '"' {
			r.rest = s[i+1:]
			return s[1:i], true
		}
	}
	return "", false
}

// plainNumber reads the digits of a positive number, or else reads nothing.
func (r *reader) plainNumber() (int, bool) {
	s, end := r.skipSpace(), 0
	for end < len(s) && '0' <= s[end] && s[end] <= '9' {
		end++
	}
	n, err := strconv.Atoi(s[:end])
	if err != nil || s[0] == '0' {
		return 0, false
	}
	r.rest = s[end:]
	return n, true
}

// anyValue returns the text up to the end of the current member, unchecked.
func (r *reader) anyValue() string {
	s, depth, quoted := r.rest, 0, false
	for i := 0; i < len(s); i++ {
		switch c := s[i]; {
		case quoted && c == '\\':
			i++
		case c == '"':
			quoted = !quoted
		case quoted:
		case c == '{' || c == '[':
			depth++
		case depth == 0 && (c == ',' || c == '}'):
			r.rest = s[i:]
			return s[:i]
		case c == '}' || c == ']':
			depth--
		}
	}
	return ""
}
