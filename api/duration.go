package api

import (
	"cmp"
	"math"
	"regexp"
	"strings"
	"time"
)

// Duration is a time.Duration that is written as text, such as "90s" or "2m". It reads days too.
type Duration time.Duration

// String writes the duration without trailing zero units: "2m", not "2m0s".
func (d Duration) String() string {
	s := time.Duration(d).String()
	if strings.HasSuffix(s, "m0s") {
		s = strings.TrimSuffix(s, "0s")
	}
	if strings.HasSuffix(s, "h0m") {
		s = strings.TrimSuffix(s, "0m")
	}
	return s
}

// MarshalText implements encoding.TextMarshaler.
func (d Duration) MarshalText() ([]byte, error) { return []byte(d.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (d *Duration) UnmarshalText(text []byte) error {
	v, err := ParseDuration(string(text))
	if err != nil {
		return err
	}
	*d = Duration(v)
	return nil
}

// days matches the days with which a duration may start.
var days = regexp.MustCompile(`^([0-9]+(?:\.[0-9]+)?)d([0-9].*)?$`)

// ParseDuration is [time.ParseDuration] with days of 24 hours, as in "7d" or "1d12h".
func ParseDuration(text string) (time.Duration, error) {
	hours, rest := "0", strings.TrimSpace(text)
	if m := days.FindStringSubmatch(rest); m != nil {
		hours, rest = m[1]+"h", cmp.Or(m[2], "0")
	}
	perHour, daysErr := time.ParseDuration(hours)
	d, err := time.ParseDuration(rest)
	if daysErr != nil || err != nil || perHour > (math.MaxInt64-max(d, 0))/24 {
		return 0, Errorf(CodeInvalid, "%.40q is not a duration; write a number and a unit, such as 30s, 2m, 48h or 7d", text)
	}
	return 24*perHour + d, nil
}
