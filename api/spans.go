package api

import (
	"cmp"
	"encoding/json"
	"slices"
	"strconv"
	"strings"
)

// Span is a run of host ports. Both ends are included.
type Span struct{ First, Last HostPort }

// Size returns how many numbers the span has.
func (s Span) Size() int { return int(s.Last-s.First) + 1 }

// Contains reports whether p lies in the span.
func (s Span) Contains(p HostPort) bool { return s.First <= p && p <= s.Last }

// Overlaps reports whether the spans have a number in common.
func (s Span) Overlaps(o Span) bool { return s.First <= o.Last && o.First <= s.Last }

func (s Span) String() string {
	if s.First == s.Last {
		return strconv.Itoa(int(s.First))
	}
	return strconv.Itoa(int(s.First)) + "-" + strconv.Itoa(int(s.Last))
}

// otherPorts is how [OtherPorts] is written.
const otherPorts = "other"

func (s Span) validate() error {
	switch {
	case s.First < 1 || s.Last < 1 || s.First > MaxPort || s.Last > MaxPort:
		return Errorf(CodeInvalid, "%s is out of bounds: ports go from 1 to %d", s, MaxPort)
	case s.First > s.Last:
		return Errorf(CodeInvalid, "span %s is reversed; write %s", s, Span{s.Last, s.First})
	}
	return nil
}

// Spans is a set of host ports, written as "7000-7099,7300". Its methods
// expect the ascending, disjoint form that ParseSpans and MergeSpans return.
type Spans []Span

// ParseSpans reads spans that are separated by commas. It refuses spans that
// are reversed, out of bounds, or that overlap each other.
func ParseSpans(text string) (Spans, error) {
	if strings.TrimSpace(text) == "" {
		return nil, nil
	}
	if strings.Count(text, ",") >= MaxPort {
		return nil, Errorf(CodeInvalid, "there are more spans than the %d port numbers, so some overlap", MaxPort)
	}
	var spans Spans
	for part := range strings.SplitSeq(text, ",") {
		lo, hi, isRun := strings.Cut(strings.ReplaceAll(part, "–", "-"), "-")
		if !isRun {
			hi = lo
		}
		first, errFirst := strconv.Atoi(strings.TrimSpace(lo))
		last, errLast := strconv.Atoi(strings.TrimSpace(hi))
		if number, protocol, has := strings.Cut(strings.TrimSpace(part), "/"); has {
			return nil, Errorf(CodeInvalid, "%.40q is not a port or a span; write %.20s, and in a range give protocol: %.10s beside it", strings.TrimSpace(part), number, protocol)
		}
		if errFirst != nil || errLast != nil {
			return nil, Errorf(CodeInvalid, "%.40q is not a port or a span; write 7000 or 7000-7099", strings.TrimSpace(part))
		}
		spans = append(spans, Span{HostPort(first), HostPort(last)})
	}
	return spans.checked()
}

func (s Spans) checked() (Spans, error) {
	sorted := s.sorted()
	for i, span := range sorted {
		if err := span.validate(); err != nil {
			return nil, err
		}
		if i > 0 && sorted[i-1].Overlaps(span) {
			return nil, Errorf(CodeInvalid, "spans %s and %s overlap (both ends are included)", sorted[i-1], span)
		}
	}
	return MergeSpans(sorted...), nil
}

func (s Spans) sorted() Spans {
	s = slices.Clone(s)
	slices.SortFunc(s, func(a, b Span) int { return cmp.Compare(a.First, b.First) })
	return s
}

// MergeSpans returns the union of the spans, ascending, with neighbours joined. [OtherPorts] adds nothing to it.
func MergeSpans(spans ...Span) Spans {
	var merged Spans
	for _, s := range Spans(spans).sorted() {
		if s == (Span{}) {
			continue
		}
		if n := len(merged); n > 0 && s.First <= merged[n-1].Last+1 {
			merged[n-1].Last = max(merged[n-1].Last, s.Last)
		} else {
			merged = append(merged, s)
		}
	}
	return merged
}

// Size returns how many numbers the set has.
func (s Spans) Size() int {
	n := 0
	for _, span := range s {
		n += span.Size()
	}
	return n
}

// from returns the spans that end at or after p.
func (s Spans) from(p HostPort) Spans {
	i, _ := slices.BinarySearchFunc(s, p, func(span Span, p HostPort) int { return cmp.Compare(span.Last, p) })
	return s[i:]
}

// Contains reports whether p is in the set.
func (s Spans) Contains(p HostPort) bool { return s.Covers(Span{p, p}) }

// Covers reports whether every number of o is in the set.
func (s Spans) Covers(o Span) bool {
	rest := s.from(o.First)
	return len(rest) > 0 && rest[0].First <= o.First && o.Last <= rest[0].Last
}

// Overlaps reports whether any number of o is in the set.
func (s Spans) Overlaps(o Span) bool {
	rest := s.from(o.First)
	return len(rest) > 0 && rest[0].Overlaps(o)
}

// Without returns the numbers of s that are not in o.
func (s Spans) Without(o Spans) Spans {
	var left Spans
	for _, span := range s {
		for _, cut := range o.from(span.First) {
			if cut.First > span.Last {
				break
			}
			if cut.First > span.First {
				left = append(left, Span{span.First, cut.First - 1})
			}
			span.First = cut.Last + 1
		}
		if span.First <= span.Last {
			left = append(left, span)
		}
	}
	return left
}

// Intersect returns the numbers that are in both sets.
func (s Spans) Intersect(o Spans) Spans { return s.Without(s.Without(o)) }

func (s Spans) String() string {
	if slices.Equal(s, OtherPorts()) {
		return otherPorts
	}
	parts := make([]string, len(s))
	for i, span := range s {
		parts[i] = span.String()
	}
	return strings.Join(parts, ",")
}

// MarshalText implements encoding.TextMarshaler.
func (s Spans) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *Spans) UnmarshalText(text []byte) (err error) {
	if strings.EqualFold(strings.TrimSpace(string(text)), otherPorts) {
		*s = OtherPorts()
		return nil
	}
	*s, err = ParseSpans(string(text))
	return err
}

// UnmarshalJSON takes a string, or a bare number for a single port.
func (s *Spans) UnmarshalJSON(data []byte) error {
	var text string
	if json.Unmarshal(data, &text) != nil {
		text = string(data)
	}
	return s.UnmarshalText([]byte(text))
}
