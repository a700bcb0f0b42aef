package kustomize

import (
	"io"
	"log"
	"os"
	"regexp"
	"strings"
)

// silence discards the advice that the library prints, for which it has no option, until restore is called.
func silence() (restore func()) {
	null, err := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	if err != nil {
		return func() {}
	}
	stderr, logged := os.Stderr, log.Writer()
	os.Stderr = null
	log.SetOutput(io.Discard)
	return func() {
		os.Stderr = stderr
		log.SetOutput(logged)
		_ = null.Close()
	}
}

var (
	// outerFolders matches an error up to the innermost folder that the build had entered.
	outerFolders = regexp.MustCompile(`(?s)^.*(recursed accumulation of|recursed merging from|couldn't make target for) path '[^']*': `)
	// asFile finds why an entry failed as a file, where the library goes on to say that it is no folder either.
	asFile = regexp.MustCompile(`(?s)accumulation err='(.*)': must build at directory`)
	steps  = regexp.MustCompile(`^((accumulating|merging) (resources|components)( from '[^']*')?: |evalsymlink failure on '[^']*' : |lstat |stat |open )+`)
)

// cause returns a build's error without the way that led to it, and with the user's paths.
func (f *files) cause(err error) string {
	text := outerFolders.ReplaceAllString(err.Error(), "")
	if inner := asFile.FindStringSubmatch(text); inner != nil {
		text = inner[1]
	}
	separator := string(os.PathSeparator)
	return strings.ReplaceAll(steps.ReplaceAllString(text, ""), f.root+separator, strings.TrimPrefix(f.shownRoot+separator, "."+separator))
}
