package api

import (
	"maps"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Limits. A request past one of them is refused.
const (
	MaxRequestBytes = 1 << 20
	MaxClaimPorts   = 256  // names in one claim, not counting aliases
	MaxAliases      = 64   // of one port
	MaxRanges       = 1024 // in one cluster
	MaxSources      = 4096 // in one range
	MaxName         = 253  // characters in the name of a claim, node, service or token
	MaxShortName    = 63   // characters in the name of a range or port
	MaxLabelBytes   = 64 << 10
	MaxPort         = 65535
)

// CheckName checks the name of a claim, node, service or token. Kind is the
// word for it in the error.
func CheckName(kind, name string) error { return checkName(kind, name, MaxName) }

// CheckShortName checks the name of a range or port.
func CheckShortName(kind, name string) error { return checkName(kind, name, MaxShortName) }

func checkName(kind, name string, limit int) error {
	switch {
	case name == "":
		return Errorf(CodeInvalid, "the %s name is missing", kind)
	case len(name) > limit:
		return Errorf(CodeInvalid, "%s name %.20q… has %d characters; the limit is %d", kind, name, len(name), limit)
	case name == "." || name == "..":
		return Errorf(CodeInvalid, "%q cannot be a %s name: it cannot stand in a URL", name, kind)
	}
	for _, r := range name {
		if !isAlphanumeric(r) && r != '.' && r != '_' && r != '-' {
			return Errorf(CodeInvalid, "%s name %q contains %q; use letters, digits, '.', '_' and '-'", kind, name, r)
		}
	}
	return nil
}

func isAlphanumeric(r rune) bool {
	return 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9'
}

// EnvName returns the form that a port or service name takes in an
// environment variable: upper case, with '_' for every other character.
func EnvName(name string) string { return strings.Map(envRune, name) }

func envRune(r rune) rune {
	if isAlphanumeric(r) {
		return unicode.ToUpper(r)
	}
	return '_'
}

// Labels are free key-value pairs on a node or claim.
type Labels map[string]string

// Matches reports whether l has every pair of the selector.
func (l Labels) Matches(selector Labels) bool {
	for k, want := range selector {
		if got, ok := l[k]; !ok || got != want {
			return false
		}
	}
	return true
}

// Text writes the labels as KEY=VALUE, in order of key, separated by commas.
func (l Labels) Text() string {
	var pairs []string
	for _, key := range slices.Sorted(maps.Keys(l)) {
		pairs = append(pairs, key+"="+l[key])
	}
	return strings.Join(pairs, ",")
}

func (l Labels) validate(field string) error {
	size := 0
	for k, v := range l {
		if k == "" {
			return invalid(field, "a label has an empty key")
		}
		if !utf8.ValidString(k) || !utf8.ValidString(v) {
			return invalid(field, "label %q is not valid UTF-8", k)
		}
		size += len(k) + len(v)
	}
	if size > MaxLabelBytes {
		return invalid(field, "the labels take %d bytes; the limit is %d", size, MaxLabelBytes)
	}
	return nil
}
