package api_test

import (
	"testing"
	"time"

	"github.com/berth/berth/api"
)

func TestDurationsTakeDays(t *testing.T) {
	for text, want := range map[string]time.Duration{"7d": 168 * time.Hour, " 1d12h30m ": 36*time.Hour + 30*time.Minute, "0.5d": 12 * time.Hour, "90s": 90 * time.Second, "0": 0, "-1s": -time.Second} {
		if got, err := api.ParseDuration(text); got != want || err != nil {
			t.Errorf("%q: got %s, %v", text, got, err)
		}
	}
	for _, text := range []string{"", "d", "7", "7days", "1d-1h", "1h1d", "1d1d", "1d12", "106752d", "99999999999d"} {
		if got, err := api.ParseDuration(text); err == nil {
			t.Errorf("%q was taken for %s", text, got)
		}
	}
}
