"""Shell scripts that make and describe a tree of files."""

AWKWARD = r"""set -e
mkdir -p empty deep/er locked readonly
printf A >same; touch gone; seq 300000 >deep/er/long; ln deep/er/long hard; mkfifo pipe
for name in -rf 'a b' 'back\slash' 'é😀' "$(printf 'new\nline')" "$(printf 'not\377utf8')" "$(printf %0250d 0)"; do
    printf %s "$name" >"./$name"
done
ln -s /etc/passwd deep/absolute; ln -s ../nowhere deep/dangling; ln -s same relative
echo a >locked/file; echo b >readonly/file; echo c >script
touch -h -d @1234567890.123456789 script deep/dangling relative deep empty; touch -d @-1.5 gone ./-rf
chmod 4751 script; chmod 0 locked/file locked; chmod 555 readonly; chmod 1777 empty
set +e"""

# It reads what is locked by opening it for a moment, which changes no time that it prints.
TREE = r"""{ stat -c %a locked; chmod u+rx locked; } 2>/dev/null
find . -mindepth 1 -printf '%y %m %T@ %P %l\n' | LC_ALL=C sort | od -An -c -v >/tmp/tree
find . -mindepth 1 -printf '%y %m %T@ %P %l\n' | LC_ALL=C sort; sha256sum </tmp/tree
find . -type f -perm -400 -exec sha256sum {} + | LC_ALL=C sort; chmod 0 locked 2>/dev/null; true"""
